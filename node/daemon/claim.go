package daemon

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/writable"
)

// ClaimOptions configure [Claim]. With the zero value it only takes the directory.
type ClaimOptions struct {
	// FailSwapOn refuses a host that has swap.
	FailSwapOn bool
	// OOMScoreAdj, if set, is given to this process. Where the kernel won't
	// allow that, as in a container, there is only a warning.
	OOMScoreAdj *int32
	// ShareMounts puts the directory on a shared mount, binding it to itself if
	// need be, so that mount propagation reaches the volumes in it. That mount stays.
	ShareMounts bool
}

// Claim takes rootDir for this process, making it if need be, until release is
// called or the process ends. It fails if another nodekit agent has claimed the
// directory, or a kubelet is running on it.
func Claim(ctx context.Context, rootDir string, opts ClaimOptions) (release func(), err error) {
	if err := CheckClaim(rootDir, opts); err != nil {
		return nil, err
	}
	if release, err = lock(rootDir); err != nil {
		return nil, err
	}
	if err = checkNoKubelet(ctx, rootDir); err == nil && opts.ShareMounts {
		err = shareMounts(rootDir)
	}
	if err != nil {
		release()
		return nil, err
	}
	adjustOOMScore(ctx, opts.OOMScoreAdj)
	return release, nil
}

// CheckClaim returns the error that [Claim] would once no other agent runs on rootDir.
// It changes nothing.
func CheckClaim(rootDir string, opts ClaimOptions) error {
	var errs []error
	if opts.FailSwapOn {
		errs = append(errs, checkNoSwap("/proc/swaps"))
	}
	if err := CheckDir(filepath.Dir(lockPath(rootDir))); err != nil {
		errs = append(errs, fmt.Errorf("root directory: %w", err))
	}
	return errors.Join(errs...)
}

// CheckDir returns why this process could not make files in a directory, or make the
// directory if it is missing. It changes nothing.
func CheckDir(path string) error { return writable.Dir(path) }

// InUse reports whether a kubelet, or an agent with its pod resources API, runs on rootDir.
func InUse(ctx context.Context, rootDir string) bool { return checkNoKubelet(ctx, rootDir) != nil }

func adjustOOMScore(ctx context.Context, score *int32) {
	if score == nil {
		return
	}
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(int(*score))), 0); err != nil {
		logr.FromContextOrDiscard(ctx).Info("Could not apply oomScoreAdj", "reason", err.Error())
	}
}

func checkNoSwap(procSwaps string) error {
	table, err := os.ReadFile(procSwaps)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The kernel has no swap at all.
	} else if err != nil {
		return err
	}
	if _, devices, _ := bytes.Cut(table, []byte("\n")); len(bytes.TrimSpace(devices)) > 0 {
		return fmt.Errorf("swap is on (%s): turn it off, or set failSwapOn to false", bytes.Fields(devices)[0])
	}
	return nil
}

var errLocked = errors.New("another agent is running on it")

func lockPath(rootDir string) string { return filepath.Join(rootDir, "nodekit", "lock") }

func lock(rootDir string) (unlock func(), err error) {
	path := lockPath(rootDir)
	if err := errors.Join(exactmode.MkdirAll(rootDir, 0o750), os.MkdirAll(filepath.Dir(path), 0o700)); err != nil {
		return nil, err
	}
	if unlock, err = lockFile(path); err != nil {
		return nil, fmt.Errorf("root directory %s: %w", rootDir, err)
	}
	return unlock, nil
}

// checkNoKubelet tries the socket that every kubelet serves, since none takes the lock.
func checkNoKubelet(ctx context.Context, rootDir string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", filepath.Join(rootDir, "pod-resources", "kubelet.sock"))
	if err != nil {
		return nil
	}
	return errors.Join(fmt.Errorf("root directory %s: a kubelet is running on it", rootDir), conn.Close())
}
