//go:build unix

package writable

import "golang.org/x/sys/unix"

// access fails for a file system that is read-only too. With AT_EACCESS, a process
// that is not root gets the benefit of its capabilities.
func access(dir string) error {
	return unix.Faccessat(unix.AT_FDCWD, dir, unix.W_OK|unix.X_OK, unix.AT_EACCESS)
}
