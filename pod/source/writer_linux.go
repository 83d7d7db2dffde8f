package source

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// hasWriter reports whether any process is known to have the file open for
// writing, which is when the kernel refuses a read lease.
func hasWriter(file *os.File) bool {
	_, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // closing releases it too
	}
	return errors.Is(err, unix.EAGAIN)
}
