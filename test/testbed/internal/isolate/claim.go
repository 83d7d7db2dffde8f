package isolate

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"github.com/nodekit/nodekit/test/testbed/internal/cgrouptree"
	"github.com/nodekit/nodekit/test/testbed/internal/loopdev"
)

const (
	// The name is short because a socket's path may not exceed 107 bytes.
	dirPattern = "nodekit-bed-*"
	// claimedFile appears in a bed's directory once its supervisor has locked the directory.
	claimedFile = "claimed"
)

// claim makes a bed's directories and cgroup. Release removes all but the logs.
func claim(logRoot string) (bed Bed, release func() error, err error) {
	dir, err := os.MkdirTemp("", dirPattern)
	if err != nil {
		return Bed{}, nil, err
	}
	bed = bedAt(dir, logRoot)
	held, err := lock(dir)
	if err != nil {
		return Bed{}, nil, errors.Join(err, os.Remove(dir))
	}
	release = func() error { return errors.Join(remove(bed), held.Close()) }
	err = errors.Join(
		os.WriteFile(filepath.Join(dir, claimedFile), nil, 0o600),
		os.Chmod(dir, 0o711), // Pods in user namespaces pass through it to their files.
		os.MkdirAll(bed.LogDir, 0o755),
		cgrouptree.Create(bed.Cgroup),
	)
	if err != nil {
		return Bed{}, nil, errors.Join(err, release())
	}
	return bed, release, nil
}

// sweep removes the directory, cgroup and loop devices of each bed whose supervisor died by SIGKILL.
// The kernel has removed the rest.
func sweep() error {
	claims, err := filepath.Glob(filepath.Join(os.TempDir(), dirPattern, claimedFile))
	for _, claim := range claims {
		dir := filepath.Dir(claim)
		if held, inUse := lock(dir); inUse == nil {
			err = errors.Join(err, remove(bedAt(dir, "")), held.Close())
		}
	}
	return err
}

func lock(dir string) (*os.File, error) {
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// remove keeps the directory for as long as the cgroup or a loop device is there, so that a sweep
// finds them all.
func remove(bed Bed) error {
	if err := errors.Join(cgrouptree.Remove(bed.Cgroup), loopdev.DetachBelow(bed.Dir)); err != nil {
		return err
	}
	return os.RemoveAll(bed.Dir)
}
