package userns

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// owner is the user whose subordinate IDs are for pods.
const owner = "kubelet"

// lookUpTimeout bounds getsubids, which may ask a directory service.
const lookUpTimeout = 30 * time.Second

// subordinateIDs returns the users and groups that the host has set aside for pods. Both are
// empty if it has not done so.
func subordinateIDs(ctx context.Context) (users, groups []span, err error) {
	account, err := user.Lookup(owner)
	if _, absent := errors.AsType[user.UnknownUserError](err); absent || errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	}
	if err != nil {
		return nil, nil, fmt.Errorf("looking up user %s: %w", owner, err)
	}
	if program, err := exec.LookPath("getsubids"); err == nil {
		return askGetsubids(ctx, program)
	}
	return readSubordinateFiles("/etc", account.Uid)
}

// askGetsubids fails for a user without IDs, since the program exits alike if its directory
// service is away. To fall back on all IDs then could give a pod those of another user.
func askGetsubids(ctx context.Context, program string) (users, groups []span, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookUpTimeout)
	defer cancel()
	ask := func(args ...string) (spans []span, err error) {
		command := exec.CommandContext(ctx, program, args...)
		command.WaitDelay = time.Second
		output, err := command.Output()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", command, err)
		}
		for line := range strings.Lines(string(output)) { // "0: kubelet 65536 7208960"
			fields := strings.Fields(line)
			s, err := parseSpan(fields[min(2, len(fields)):])
			if err != nil {
				return nil, fmt.Errorf("%s: %q: %w", command, line, err)
			}
			spans = append(spans, s)
		}
		return spans, nil
	}
	if users, err = ask(owner); err != nil {
		return nil, nil, err
	}
	groups, err = ask("-g", owner)
	return users, groups, err
}

// readSubordinateFiles reads subuid and subgid. An entry may name its user by number.
func readSubordinateFiles(dir, ownerID string) (users, groups []span, err error) {
	read := func(name string) (spans []span, err error) {
		path := filepath.Join(dir, name)
		content, err := os.ReadFile(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for number, line := range strings.Split(string(content), "\n") { // "kubelet:65536:7208960"
			fields := strings.Split(strings.TrimSpace(line), ":")
			if fields[0] != owner && fields[0] != ownerID {
				continue
			}
			s, err := parseSpan(fields[1:])
			if err != nil {
				return nil, fmt.Errorf("%s:%d: %w", path, number+1, err)
			}
			spans = append(spans, s)
		}
		return spans, nil
	}
	if users, err = read("subuid"); err != nil {
		return nil, nil, err
	}
	groups, err = read("subgid")
	return users, groups, err
}

func parseSpan(fields []string) (span, error) {
	if len(fields) != 2 {
		return span{}, errors.New("expected a first ID and a count")
	}
	// A bit to spare lets a range end with the last ID.
	first, firstErr := strconv.ParseUint(fields[0], 10, 33)
	count, countErr := strconv.ParseUint(fields[1], 10, 33)
	return span{first, first + count}, errors.Join(firstErr, countErr)
}
