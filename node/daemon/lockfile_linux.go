package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/internal/background"
)

// lockPoll is how often AwaitLockFile tries. Waiting in the kernel could not be cancelled.
const lockPoll = 200 * time.Millisecond

// CheckLockFile returns why [AwaitLockFile] could not open the file. It does not try,
// because that would stop a holder that has --exit-on-lock-contention.
func CheckLockFile(path string) error {
	info, err := os.Stat(path)
	if err == nil && info.IsDir() {
		return fmt.Errorf("%s is a directory", path)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	dir := filepath.Dir(path)
	if _, err := os.Stat(dir); err != nil {
		return err
	}
	return CheckDir(dir)
}

// AwaitLockFile waits for the lock that the kubelet takes with --lock-file, and holds
// it until release is called. If onContention is not nil, it is called once another
// process opens the file, as with --exit-on-lock-contention.
func AwaitLockFile(ctx context.Context, path string, onContention func()) (release func(), err error) {
	unlock, err := lockFile(path)
	if errors.Is(err, errLocked) {
		logr.FromContextOrDiscard(ctx).Info("Waiting for the lock file", "path", path)
	}
	for errors.Is(err, errLocked) {
		if err := background.Sleep(ctx, lockPoll); err != nil {
			return nil, err
		}
		unlock, err = lockFile(path)
	}
	if err != nil || onContention == nil {
		return unlock, err
	}

	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		unlock()
		return nil, fmt.Errorf("watching %s: %w", path, err)
	}
	events := os.NewFile(uintptr(fd), "inotify")
	release = func() {
		events.Close()
		unlock()
	}
	if _, err := unix.InotifyAddWatch(fd, path, unix.IN_OPEN|unix.IN_DELETE_SELF); err != nil {
		release()
		return nil, fmt.Errorf("watching %s: %w", path, err)
	}
	go func() {
		if _, err := events.Read(make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1)); err == nil {
			onContention()
		}
	}()
	return release, nil
}
