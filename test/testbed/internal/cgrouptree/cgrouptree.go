// Package cgrouptree makes and removes one cgroup subtree in every mounted hierarchy, v1 and v2.
// Paths are as the kubelet's cgroupRoot: absolute, below the root of each hierarchy.
package cgrouptree

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"
)

// Create makes the cgroup at path, whose parent must exist, ready to have children.
func Create(path string) error {
	mounts, err := hierarchies()
	if err != nil {
		return err
	}
	for _, m := range mounts {
		dir := filepath.Join(m.Mountpoint, path)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		switch {
		case m.FSType == "cgroup2":
			err = delegateControllers(dir)
		case slices.Contains(strings.Split(m.VFSOptions, ","), "cpuset"):
			// A new v1 cpuset is empty, and so takes no process.
			err = errors.Join(inherit(dir, "cpuset.cpus"), inherit(dir, "cpuset.mems"))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Delegate lets the children of a cgroup have all its controllers, on a host with only cgroup v2.
func Delegate(path string) error { return delegateControllers(filepath.Join("/sys/fs/cgroup", path)) }

func delegateControllers(dir string) error {
	available, err := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
	if err != nil {
		return err
	}
	for controller := range strings.FieldsSeq(string(available)) {
		if err := os.WriteFile(filepath.Join(dir, "cgroup.subtree_control"), []byte("+"+controller), 0); err != nil {
			return err
		}
	}
	return nil
}

func inherit(dir, file string) error {
	value, err := os.ReadFile(filepath.Join(filepath.Dir(dir), file))
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, file), value, 0)
}

// Dirs returns the directories of the cgroup at path and all below it, parents first.
func Dirs(path string) ([]string, error) {
	if filepath.Join("/", path) == "/" {
		return nil, fmt.Errorf("cgroup %q is not a subtree", path)
	}
	mounts, err := hierarchies()
	if err != nil {
		return nil, err
	}
	var dirs []string
	for _, m := range mounts {
		err := filepath.WalkDir(filepath.Join(m.Mountpoint, path), func(dir string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, dir)
			}
			return ignoreGone(err)
		})
		if err != nil {
			return nil, err
		}
	}
	return dirs, nil
}

// Processes returns the processes in and below the cgroup at path that the caller's PID namespace
// can see. A process may be listed more than once.
func Processes(path string) ([]int, error) {
	dirs, err := Dirs(path)
	if err != nil {
		return nil, err
	}
	var pids []int
	for _, dir := range dirs {
		list, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		if ignoreGone(err) != nil {
			return nil, err
		}
		for field := range strings.FieldsSeq(string(list)) {
			if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
				pids = append(pids, pid)
			}
		}
	}
	return pids, nil
}

// Remove removes the cgroup at path and all below it. Their processes must have been killed; it
// waits a while for them to finish exiting. A missing cgroup is not an error.
func Remove(path string) error {
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		err := removeOnce(path)
		if !errors.Is(err, syscall.EBUSY) || time.Now().After(deadline) {
			return err
		}
	}
}

func removeOnce(path string) error {
	dirs, err := Dirs(path)
	if err != nil {
		return err
	}
	for _, dir := range slices.Backward(dirs) {
		if err := ignoreGone(syscall.Rmdir(dir)); err != nil {
			return fmt.Errorf("removing %s: %w", dir, err)
		}
	}
	return nil
}

// hierarchies leaves out the views of a hierarchy that are mounted in containers.
func hierarchies() ([]*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter("/sys/fs/cgroup"))
	return slices.DeleteFunc(mounts, func(m *mountinfo.Info) bool {
		return m.FSType != "cgroup" && m.FSType != "cgroup2"
	}), err
}

func ignoreGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) {
		return nil
	}
	return err
}
