// Package loopdev frees a bed's loop devices. No namespace holds them: they belong to the host,
// and outlast every process and mount.
package loopdev

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// device is a loop device that has a backing file.
type device struct {
	path   string
	number uint64
	status *unix.LoopInfo64
	// backingFile is the kernel's name for that file now.
	backingFile string
}

// Below returns the paths of the loop devices whose backing file is below dir, and of those that are
// stacked on one of them. Each comes before the device that backs it.
func Below(dir string) ([]string, error) {
	devices, err := below(dir)
	var paths []string
	for _, d := range devices {
		paths = append(paths, d.path)
	}
	return paths, err
}

// DetachBelow detaches the devices that [Below] returns, and no other. The kernel frees one that is
// still mounted or open when its last user goes.
func DetachBelow(dir string) error {
	devices, err := below(dir)
	for _, d := range devices {
		err = errors.Join(err, d.detach())
	}
	return err
}

func below(dir string) ([]device, error) {
	dir, err := filepath.EvalSymlinks(dir)
	if errors.Is(err, fs.ErrNotExist) { // Another sweep has removed it.
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	all, err := attached()
	if err != nil {
		return nil, err
	}
	var found []device
	seen := map[uint64]bool{}
	var add func(device)
	add = func(d device) {
		if seen[d.number] {
			return
		}
		seen[d.number] = true
		// A stacked device is known by number: once its bind mount has gone, its file has no name.
		for _, upper := range all {
			if upper.status.Rdevice == d.number {
				add(upper)
			}
		}
		found = append(found, d)
	}
	for _, d := range all {
		if d.isBelow(dir) {
			add(d)
		}
	}
	return found, nil
}

// isBelow tries two names. The kernel's loses its start when the file's mount goes. The one that
// was given when the device was attached is optional, and is cut at 63 bytes.
func (d device) isBelow(dir string) bool {
	given := unix.ByteSliceToString(d.status.File_name[:])
	return strings.HasPrefix(d.backingFile, dir+"/") || strings.HasPrefix(given, dir+"/")
}

func attached() ([]device, error) {
	files, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
	if err != nil {
		return nil, err
	}
	var devices []device
	for _, file := range files {
		d, err := inspect(file)
		if isGone(err) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("inspecting %s: %w", file, err)
		}
		devices = append(devices, d)
	}
	return devices, nil
}

// inspect describes the device that a backing_file in sysfs belongs to.
func inspect(sysfsFile string) (device, error) {
	path := "/dev/" + filepath.Base(filepath.Dir(filepath.Dir(sysfsFile)))
	// While it is open, the device cannot be given to another file.
	file, err := os.Open(path)
	if err != nil {
		return device{}, err
	}
	defer file.Close()
	status, err := unix.IoctlLoopGetStatus64(int(file.Fd()))
	if err != nil {
		return device{}, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return device{}, err
	}
	name, err := os.ReadFile(sysfsFile)
	if err != nil {
		return device{}, err
	}
	return device{path: path, number: stat.Rdev, status: status, backingFile: strings.TrimSpace(string(name))}, nil
}

// detach does nothing if the device has since been freed, or given to another file.
func (d device) detach() error {
	err := d.clear()
	if err == nil || isGone(err) {
		return nil
	}
	return fmt.Errorf("detaching %s: %w", d.path, err)
}

func (d device) clear() error {
	file, err := os.Open(d.path)
	if err != nil {
		return err
	}
	defer file.Close()
	now, err := unix.IoctlLoopGetStatus64(int(file.Fd()))
	if err != nil {
		return err
	}
	if now.Device != d.status.Device || now.Inode != d.status.Inode {
		return nil
	}
	return unix.IoctlSetInt(int(file.Fd()), unix.LOOP_CLR_FD, 0)
}

// isGone reports whether an error says that the device has no backing file.
func isGone(err error) bool {
	return errors.Is(err, unix.ENXIO) || errors.Is(err, unix.ENODEV) || errors.Is(err, fs.ErrNotExist)
}
