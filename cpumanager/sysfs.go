package cpumanager

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strconv"
	"strings"

	"k8s.io/utils/cpuset"
)

const (
	cpuDir     = "devices/system/cpu"
	nodeDir    = "devices/system/node"
	onlineFile = cpuDir + "/online"
)

// readTopology reads the online CPUs from a Linux sysfs, such as os.DirFS("/sys").
// A core or an L3 group is numbered by its first CPU. Where sysfs is silent, as in
// some sandboxes, a CPU is a core of its own in socket 0 and NUMA node 0, and its L3
// group is its socket.
func readTopology(sysfs fs.FS) (*Topology, error) {
	cpus, err := readCPUs(sysfs)
	if err != nil {
		return nil, fmt.Errorf("cpumanager: reading sysfs: %w", err)
	}
	return NewTopology(cpus)
}

// followSysfs returns a function that costs one read unless CPUs came or went.
// Its calls must not overlap.
func followSysfs(sysfs fs.FS) func() (*Topology, error) {
	var last *Topology
	return func() (_ *Topology, err error) {
		if online, err := readList(sysfs, onlineFile); err == nil && last != nil && same(online, last.online) {
			return last, nil
		}
		last, err = readTopology(sysfs)
		return last, err
	}
}

func readCPUs(sysfs fs.FS) ([]CPU, error) {
	online, err := readList(sysfs, onlineFile)
	if err != nil {
		return nil, err
	}
	nodeOf, err := readNodes(sysfs)
	if err != nil {
		return nil, err
	}
	var cpus []CPU
	coreOf, l3Of, firstOfSocket := map[int]int{}, map[int]int{}, map[int]int{}
	for _, id := range online.List() {
		dir := path.Join(cpuDir, "cpu"+strconv.Itoa(id))
		socket, err := readNumber(sysfs, dir+"/topology/physical_package_id")
		if unlessMissing(err) != nil {
			return nil, err
		}
		if _, ok := firstOfSocket[socket]; !ok {
			firstOfSocket[socket] = id
		}
		// core_id won't do: it repeats in each socket, and on some machines in each die.
		if _, ok := coreOf[id]; !ok {
			siblings, err := readList(sysfs, dir+"/topology/thread_siblings_list")
			if unlessMissing(err) != nil {
				return nil, err
			}
			setAll(coreOf, siblings.Union(cpuset.New(id)), id)
		}
		if _, ok := l3Of[id]; !ok {
			sharers, err := readL3(sysfs, dir)
			if err != nil {
				return nil, err
			}
			l3Of[id] = firstOfSocket[socket]
			setAll(l3Of, sharers, id)
		}
		cpus = append(cpus, CPU{ID: id, Core: coreOf[id], L3: l3Of[id], NUMANode: nodeOf[id], Socket: socket})
	}
	return cpus, nil
}

// readNodes returns the NUMA node of each CPU.
func readNodes(sysfs fs.FS) (map[int]int, error) {
	entries, err := fs.ReadDir(sysfs, nodeDir)
	if unlessMissing(err) != nil {
		return nil, err
	}
	nodeOf := map[int]int{}
	for _, entry := range entries {
		node, err := strconv.Atoi(strings.TrimPrefix(entry.Name(), "node"))
		if err != nil {
			continue
		}
		cpus, err := readList(sysfs, path.Join(nodeDir, entry.Name(), "cpulist"))
		if err != nil {
			return nil, err
		}
		setAll(nodeOf, cpus, node)
	}
	return nodeOf, nil
}

// readL3 returns the CPUs that share a CPU's level 3 cache, if it has one.
func readL3(sysfs fs.FS, dir string) (cpuset.CPUSet, error) {
	for index := 0; ; index++ {
		cache := fmt.Sprintf("%s/cache/index%d", dir, index)
		switch level, err := readNumber(sysfs, cache+"/level"); {
		case errors.Is(err, fs.ErrNotExist):
			return cpuset.New(), nil
		case err != nil:
			return cpuset.New(), err
		case level == 3:
			return readList(sysfs, cache+"/shared_cpu_list")
		}
	}
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func setAll(numbers map[int]int, cpus cpuset.CPUSet, number int) {
	for _, cpu := range cpus.UnsortedList() {
		numbers[cpu] = number
	}
}

func readNumber(sysfs fs.FS, name string) (int, error) { return readFile(sysfs, name, strconv.Atoi) }

func readList(sysfs fs.FS, name string) (cpuset.CPUSet, error) {
	return readFile(sysfs, name, parseList)
}

func readFile[T any](sysfs fs.FS, name string, parse func(string) (T, error)) (value T, err error) {
	data, err := fs.ReadFile(sysfs, name)
	if err != nil {
		return value, err
	}
	if value, err = parse(strings.TrimSpace(string(data))); err != nil {
		return value, fmt.Errorf("%s: %w", name, err)
	}
	return value, nil
}

// parseList bounds a list such as "0-3,8" before cpuset.Parse spells its ranges out.
func parseList(text string) (cpuset.CPUSet, error) {
	total := 0
	for span := range strings.SplitSeq(text, ",") {
		low, high, _ := strings.Cut(span, "-")
		first, _ := strconv.Atoi(low)
		last, _ := strconv.Atoi(high)
		last = max(first, last)
		if total += last - first + 1; last >= maxCPUs || total > maxCPUs {
			return cpuset.New(), fmt.Errorf("%.40q goes beyond %d CPUs", text, maxCPUs)
		}
	}
	cpus, err := cpuset.Parse(text)
	if err != nil {
		return cpus, fmt.Errorf("%.40q is not a list of CPUs", text)
	}
	return cpus, nil
}
