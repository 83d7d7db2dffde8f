package eviction

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// CgroupNotifier is a [MemoryNotifier] that listens to the cgroup of all pods.
//
// On cgroup v1 the kernel reports when the headroom is used, and when it reclaims
// memory at the cgroup's limit. Version 2 has no thresholds: it reports when the
// cgroup reaches its limit and, if it has PSI, when pods stall for want of memory.
// A shortage of which it says nothing is found by the next measurement.
type CgroupNotifier struct {
	// Cgroup is a path within the hierarchy, such as /kubepods. Empty means that
	// there is none, and nothing is reported.
	Cgroup string
	// Mount is where the host's /sys/fs/cgroup is, if elsewhere.
	Mount string
}

// WaitForShortage implements [MemoryNotifier]. It holds nothing between calls.
func (n CgroupNotifier) WaitForShortage(ctx context.Context, headroom int64) error {
	var set pollSet
	defer set.close()
	cancelled, err := set.eventfd()
	if err != nil {
		return err
	}
	mount := cmp.Or(n.Mount, "/sys/fs/cgroup")
	switch _, v2Err := os.Stat(filepath.Join(mount, "cgroup.controllers")); {
	case n.Cgroup == "":
	case v2Err == nil:
		err = set.listenV2(filepath.Join(mount, n.Cgroup))
	default:
		err = set.listenV1(filepath.Join(mount, "memory", n.Cgroup), headroom)
	}
	if err != nil {
		return err
	}

	written := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_, _ = unix.Write(cancelled, []byte{1, 0, 0, 0, 0, 0, 0, 1}) // any count but 0, in either byte order
		close(written)
	})
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Poll(set, -1)
	}
	if !stop() {
		<-written // or the descriptor might be another's by then
	}
	return cmp.Or(ctx.Err(), err)
}

// pollSet owns descriptors. They are raw, because Go's poller would take their events.
type pollSet []unix.PollFd

func (s *pollSet) close() {
	for _, entry := range *s {
		unix.Close(int(entry.Fd))
	}
}

func (s *pollSet) eventfd() (int, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return 0, os.NewSyscallError("eventfd", err)
	}
	*s = append(*s, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	return fd, nil
}

func (s *pollSet) listenV1(dir string, headroom int64) error {
	text, err := os.ReadFile(filepath.Join(dir, "memory.usage_in_bytes"))
	if err != nil {
		return err
	}
	usage, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return err
	}
	// The kernel counts in pages, and says nothing of a level that is already reached.
	level := usage + headroom + int64(os.Getpagesize())
	return errors.Join(
		s.subscribeV1(dir, "memory.usage_in_bytes", fmt.Sprint(level)),
		s.subscribeV1(dir, "memory.pressure_level", "low,local"))
}

func (s *pollSet) subscribeV1(dir, name, argument string) error {
	event, err := s.eventfd()
	if err != nil {
		return err
	}
	subject, err := os.Open(filepath.Join(dir, name))
	if err != nil {
		return err
	}
	defer subject.Close()
	return os.WriteFile(filepath.Join(dir, "cgroup.event_control"), fmt.Appendf(nil, "%d %d %s", event, subject.Fd(), argument), 0)
}

// listenV2 fails only if the kernel has neither way.
func (s *pollSet) listenV2(dir string) error {
	eventsErr := s.subscribeV2(filepath.Join(dir, "memory.events.local"), unix.O_RDONLY, func(fd int) error {
		_, err := unix.Read(fd, make([]byte, 512)) // Until it is read, the file counts as changed.
		return err
	})
	stallErr := s.subscribeV2(filepath.Join(dir, "memory.pressure"), unix.O_RDWR, func(fd int) error {
		// 20 ms of stall in 2 s, the shortest window that needs no capability.
		_, err := unix.Write(fd, []byte("some 20000 2000000\x00"))
		return err
	})
	if eventsErr == nil || stallErr == nil {
		return nil
	}
	return errors.Join(eventsErr, stallErr)
}

func (s *pollSet) subscribeV2(path string, mode int, arm func(fd int) error) error {
	fd, err := unix.Open(path, mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	if err := arm(fd); err != nil {
		unix.Close(fd)
		return &os.PathError{Op: "subscribe to", Path: path, Err: err}
	}
	*s = append(*s, unix.PollFd{Fd: int32(fd), Events: unix.POLLPRI})
	return nil
}
