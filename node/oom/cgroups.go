package oom

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// The files in which cgroups count their kills.
const (
	counterFileV1 = "memory.oom_control"
	counterFileV2 = "memory.events"
)

// hierarchy is the tree of cgroups that has the memory controller.
type hierarchy struct {
	mount string
	v2    bool
}

func findHierarchy(mount string) hierarchy {
	if _, err := os.Stat(filepath.Join(mount, "cgroup.controllers")); err == nil {
		return hierarchy{mount: mount, v2: true}
	}
	return hierarchy{mount: filepath.Join(mount, "memory")}
}

// A counter is what a cgroup says of its kills.
type counter struct {
	Kills int64 `json:"kills,omitempty"`
	// Groups counts the times that all of a cgroup's processes were killed together.
	Groups int64 `json:"groups,omitempty"`
}

// processes is how many have surely been killed. The first victim of a group is killed
// again with the rest, and counted again unless it has already gone.
func (c counter) processes() int64 { return max(c.Kills-c.Groups, c.Groups) }

// A reading is what a pod's cgroups say at one moment.
type reading struct {
	// pod includes containers that are gone. Cgroup v1 has no such count.
	pod counter
	// instances has the kills of each container that has a cgroup, by ID.
	instances map[string]int64
}

// read takes a cgroup that does not exist to have no kills.
func (h hierarchy) read(podCgroup string) (reading, error) {
	dir := filepath.Join(h.mount, podCgroup)
	own, err := h.readCounter(dir)
	if err != nil {
		return reading{}, err
	}
	r := reading{instances: map[string]int64{}}
	if h.v2 {
		if own.Kills == 0 {
			return r, nil
		}
		r.pod = own
	} else {
		r.instances[noInstance] = own.processes()
	}
	for _, name := range children(dir) {
		kills, err := h.killsBelow(filepath.Join(dir, name))
		if err != nil {
			return reading{}, err
		}
		r.instances[instanceID(name)] += kills
	}
	return r, nil
}

// killsBelow includes the cgroups that a container has made within its own.
func (h hierarchy) killsBelow(dir string) (int64, error) {
	own, err := h.readCounter(dir)
	if err != nil || h.v2 {
		return own.processes(), err
	}
	sum := own.processes()
	for _, name := range children(dir) {
		kills, err := h.killsBelow(filepath.Join(dir, name))
		if err != nil {
			return 0, err
		}
		sum += kills
	}
	return sum, nil
}

func (h hierarchy) readCounter(dir string) (counter, error) {
	name := counterFileV1
	if h.v2 {
		name = counterFileV2
	}
	content, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil && !isGone(err) {
		return counter{}, err
	}
	var c counter
	for line := range strings.Lines(string(content)) {
		key, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		value, _ := strconv.ParseInt(text, 10, 64)
		switch key {
		case "oom_kill":
			c.Kills = value
		case "oom_group_kill":
			c.Groups = value
		}
	}
	return c, nil
}

// isGone also covers a cgroup that was removed while its file was open.
func isGone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) }

// children is empty for a cgroup that has gone.
func children(dir string) (names []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names
}

// instanceID returns the container's ID from the name of its cgroup, which is the ID
// itself or of the form "cri-containerd-ID.scope".
func instanceID(name string) string {
	name = strings.TrimSuffix(name, ".scope")
	return name[strings.LastIndexByte(name, '-')+1:]
}
