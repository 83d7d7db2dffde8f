package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/internal/exactmode"
)

// HoldDevice keeps a block device open, as the kubelet does for each pod that uses it. If
// the disk is pulled, no other can then take its number, and be written to by mistake.
//
// The device is bound at path, and a loop device holds that, so it outlasts the agent.
// It can be repeated.
func HoldDevice(device, path string) error {
	info, err := os.Stat(device)
	if err != nil {
		return err
	}
	if info.Mode().Type() != fs.ModeDevice {
		return fmt.Errorf("%s is not a block device", device)
	}
	if held, err := os.Stat(path); err != nil || !os.SameFile(held, info) {
		if err := bindDevice(device, path); err != nil {
			return err
		}
	}
	if len(loopsOn(path)) > 0 {
		return nil
	}
	return attachLoop(path)
}

func bindDevice(device, path string) error {
	if err := ReleaseDevice(path); err != nil {
		return err
	}
	if err := exactmode.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	if err := exactmode.Touch(path, 0o750); err != nil {
		return err
	}
	return Bind(device, path)
}

// ReleaseDevice undoes [HoldDevice], or any part of it.
func ReleaseDevice(path string) error {
	for _, loop := range loopsOn(path) {
		if err := detachLoop(loop); err != nil {
			return err
		}
	}
	if err := UnmountAll(path); err != nil {
		return err
	}
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// loopsOn returns the loop devices that are backed by the file.
func loopsOn(path string) (loops []string) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return nil
	}
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		content, _ := os.ReadFile(file) // The device may just have been detached.
		// The kernel adds a word to the path once the disk's own node has gone.
		backing := strings.TrimSuffix(strings.TrimSpace(string(content)), " (deleted)")
		if backing == path {
			loops = append(loops, filepath.Join("/dev", filepath.Base(filepath.Dir(filepath.Dir(file)))))
		}
	}
	return loops
}

func attachLoop(path string) error {
	backing, err := os.Open(path)
	if err != nil {
		return err
	}
	defer backing.Close()
	control, err := os.Open("/dev/loop-control")
	if err != nil {
		return err
	}
	defer control.Close()

	// Another program may take a free device first.
	const attempts = 100
	for range attempts {
		if err = attachFreeLoop(control, backing); !errors.Is(err, unix.EBUSY) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("attaching a loop device to %s: %w", path, err)
	}
	return nil
}

func attachFreeLoop(control, backing *os.File) error {
	number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
	if err != nil {
		return err
	}
	loop, err := os.Open(fmt.Sprint("/dev/loop", number))
	if err != nil {
		return err
	}
	defer loop.Close()
	return unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_SET_FD, int(backing.Fd()))
}

func detachLoop(device string) error {
	loop, err := os.Open(device)
	if err != nil {
		return err
	}
	defer loop.Close()
	if err := unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
		return &fs.PathError{Op: "detach", Path: device, Err: err}
	}
	return nil
}
