package env

import (
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// openRegular looks before it opens. A container can make a FIFO, which would block, or a
// device node, on which even an open may act.
func openRegular(root *os.Root, name string) (io.ReadCloser, error) {
	handle, err := root.OpenFile(name, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	info, err := handle.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errNotRegular
	}
	// Without the flag, a container's lease on the file would hold the open up.
	return os.OpenFile("/proc/self/fd/"+strconv.Itoa(int(handle.Fd())), os.O_RDONLY|unix.O_NONBLOCK, 0)
}
