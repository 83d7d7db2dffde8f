package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// detachPatience is how long a device may stay open after its volume's last user has gone.
const detachPatience = 5 * time.Second

// loopDevice is the path of a loop device.
type loopDevice string

const noDevice loopDevice = ""

// attachLoopDevice returns the file's device, which it attaches if there is none.
func attachLoopDevice(file string) (loopDevice, error) {
	device, err := losetup("--find", "--show", "--nooverlap", file)
	return loopDevice(device), err
}

// findLoopDevice returns the file's device, or noDevice.
func findLoopDevice(file string) (loopDevice, error) {
	devices, err := losetup("--noheadings", "--output=NAME", "--associated", file)
	first, _, _ := strings.Cut(devices, "\n")
	return loopDevice(strings.TrimSpace(first)), err
}

// detachLoopDevice returns nil once the file has no device.
func detachLoopDevice(file string) error {
	device, err := findLoopDevice(file)
	if err != nil || device == noDevice {
		return err
	}
	if _, err := losetup("--detach", string(device)); err != nil {
		return err
	}
	// The kernel waits for the last close, and programs such as udev open any device for a moment.
	for deadline := time.Now().Add(detachPatience); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if device, err := findLoopDevice(file); err != nil || device == noDevice {
			return err
		}
	}
	return fmt.Errorf("%s is still in use", device)
}

// takeFileSize has the device grow to the size of its file.
func (d loopDevice) takeFileSize() error {
	_, err := losetup("--set-capacity", string(d))
	return err
}

func (d loopDevice) size() (int64, error) {
	file, err := os.Open(string(d))
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.Seek(0, io.SeekEnd)
}

// presence says how a device appears at a path.
type presence int

const (
	absent presence = iota
	asFileSystem
	asBlockDevice
)

// presenceAt asks the kernel, because a path that exists proves nothing: after a reboot, an empty
// directory or file is left where a volume was.
func (d loopDevice) presenceAt(path string) (presence, error) {
	if d == noDevice {
		return absent, nil
	}
	var device, there unix.Stat_t
	if err := unix.Stat(string(d), &device); err != nil {
		return absent, fmt.Errorf("stat %s: %w", d, err)
	}
	switch err := unix.Stat(path, &there); {
	case errors.Is(err, fs.ErrNotExist):
		return absent, nil
	case err != nil:
		return absent, fmt.Errorf("stat %s: %w", path, err)
	case there.Dev == device.Rdev:
		return asFileSystem, nil
	case there.Mode&unix.S_IFMT == unix.S_IFBLK && there.Rdev == device.Rdev:
		return asBlockDevice, nil
	default:
		return absent, nil
	}
}

// losetup takes no context: a call that its caller gives up on is better finished than cut short.
func losetup(args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command("losetup", args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSpace(string(output)), nil
}
