package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

const unitSuffix = ".service"

// journaledServices returns those of the services that the journal has entries of. On a
// node without journalctl, there are none.
func journaledServices(ctx context.Context, services []string) sets.Set[string] {
	cmd := journalctl(ctx, "--field=_SYSTEMD_UNIT")
	output, err := cmd.StdoutPipe()
	if err != nil || cmd.Start() != nil {
		return nil
	}
	found := sets.New[string]()
	for units := bufio.NewScanner(output); units.Scan(); {
		if service, ok := strings.CutSuffix(units.Text(), unitSuffix); ok && slices.Contains(services, service) {
			found.Insert(service)
		}
	}
	_ = cmd.Wait() // What it listed before it failed is still true.
	return found
}

// copyJournal writes the services' entries to w, and any complaint of journalctl's.
func copyJournal(ctx context.Context, w io.Writer, services []string, filter logFilter) error {
	cmd := journalctl(ctx, journalArgs(services, filter)...)
	cmd.Stdout, cmd.Stderr = w, w
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return nil // It has said why, or only found no match.
	}
	if err != nil && cmd.Process == nil {
		_, err = io.WriteString(w, "\nerror: journal output not available\n")
	}
	return err
}

// journalArgs joins each value to its option, so that none can pass for an option itself.
func journalArgs(services []string, filter logFilter) []string {
	args := []string{"--utc", "--no-pager", "--output=short-precise"}
	if filter.boot != nil {
		args = append(args, fmt.Sprintf("--boot=%d", *filter.boot))
	}
	for _, service := range services {
		args = append(args, "--unit="+service+unitSuffix)
	}
	if filter.since != nil {
		args = append(args, "--since="+journalTime(*filter.since))
	}
	if filter.until != nil {
		args = append(args, "--until="+journalTime(*filter.until))
	}
	if filter.tailLines != nil {
		args = append(args, fmt.Sprintf("--lines=%d", *filter.tailLines))
	}
	if filter.pattern != "" {
		args = append(args, "--grep="+filter.pattern)
	}
	return args
}

// journalTime counts from the epoch, because journalctl would read a date in the node's time zone.
func journalTime(t time.Time) string { return fmt.Sprintf("@%d", max(t.Unix(), 0)) }

func journalctl(ctx context.Context, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "journalctl", args...)
}
