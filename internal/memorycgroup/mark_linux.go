package memorycgroup

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// markAttribute is an extended attribute, so the mark lasts exactly as long as the
// cgroup and its values. Cgroups have had those since Linux 5.7.
const markAttribute = "user.nodekit.memoryqos"

// Mark returns what SetMark last stored, or "".
func Mark(dir string) (string, error) {
	buffer := make([]byte, 256)
	size, err := unix.Getxattr(dir, markAttribute, buffer)
	switch {
	case errors.Is(err, unix.ENODATA), cannotHold(err):
		return "", nil
	case err != nil:
		return "", &fs.PathError{Op: "getxattr", Path: dir, Err: err}
	default:
		return string(buffer[:size]), nil
	}
}

// SetMark stores a short text with the cgroup, where the kernel allows it.
func SetMark(dir, mark string) error {
	if err := unix.Setxattr(dir, markAttribute, []byte(mark), 0); err != nil && !cannotHold(err) {
		return &fs.PathError{Op: "setxattr", Path: dir, Err: err}
	}
	return nil
}

// cannotHold reports whether there is no cgroup, or none that can have a mark.
func cannotHold(err error) bool { return errors.Is(err, unix.ENOTSUP) || errors.Is(err, unix.ENOENT) }
