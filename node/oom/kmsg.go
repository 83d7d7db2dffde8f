package oom

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	kmsgPath = "/dev/kmsg"
	// maxRecord is the most that the kernel gives for one record.
	maxRecord = 8 << 10
)

// kernelLog is a reader's place in the kernel's log.
type kernelLog interface {
	// drain passes on each record that is new, without blocking. It reports whether it
	// has missed any.
	drain(each func(record []byte)) (missed bool)
	close()
}

type kmsg struct {
	file    *os.File
	conn    syscall.RawConn
	buffer  []byte
	stopped chan struct{}
}

// openKmsg starts at the log's end, and calls wake whenever it grows.
func openKmsg(wake func()) (kernelLog, error) {
	file, err := os.OpenFile(kmsgPath, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	conn, err := seekKmsgEnd(file)
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("%s: %w", kmsgPath, err)
	}
	k := &kmsg{file: file, conn: conn, buffer: make([]byte, maxRecord), stopped: make(chan struct{})}
	go func() {
		defer close(k.stopped)
		// This only waits, so that whoever drains knows that no record is on its way to them.
		_ = conn.Read(func(uintptr) (done bool) {
			wake()
			return false
		})
	}()
	return k, nil
}

func seekKmsgEnd(file *os.File) (syscall.RawConn, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	// Nodes in containers often have a link to the console there, to satisfy the kubelet.
	if info.Sys().(*syscall.Stat_t).Rdev != unix.Mkdev(1, 11) {
		return nil, errors.New("it is not the kernel's log")
	}
	if _, err := file.Seek(0, unix.SEEK_END); err != nil {
		return nil, err
	}
	return file.SyscallConn()
}

func (k *kmsg) drain(each func(record []byte)) (missed bool) {
	err := k.conn.Control(func(fd uintptr) {
		for {
			n, err := unix.Read(int(fd), k.buffer)
			switch {
			case err == nil:
				each(k.buffer[:n])
			case errors.Is(err, unix.EINTR):
			case errors.Is(err, unix.EPIPE): // The next records were overwritten.
				missed = true
			case errors.Is(err, unix.EAGAIN):
				return
			default:
				missed = true
				return
			}
		}
	})
	return missed || err != nil
}

func (k *kmsg) close() {
	k.file.Close()
	<-k.stopped
}
