//go:build unix

package daemon

import (
	"errors"
	"io/fs"
	"sync"

	"golang.org/x/sys/unix"
)

// lockFile holds a bare descriptor, for the garbage collector would close an os.File
// whose unlock function is not kept.
func lockFile(path string) (unlock func(), err error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	unlock = sync.OnceFunc(func() {
		// Closing is not enough: a child shares the lock from its fork until its exec.
		_ = unix.Flock(fd, unix.LOCK_UN)
		_ = unix.Close(fd) // Nothing was written.
	})
	if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
		unlock()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, errLocked
		}
		return nil, err
	}
	return unlock, nil
}
