package stats

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/internal/fsusage"
)

// NodeUsage returns the node's CPU, memory, process IDs and root filesystem, and
// as system containers the CPU and memory of [Options.PodsCgroup] and
// [Options.SystemCgroups]. It reads a few kernel files, and never asks the runtime.
func (p *Provider) NodeUsage() (statsapi.NodeStats, error) {
	node, err := p.nodeStats(cpuAndMemory, p.opts.SystemCgroups)
	return node, errors.Join(err, p.addNodeLimits(&node))
}

func (p *Provider) nodeStats(wanted detail, systemCgroups map[string]string) (statsapi.NodeStats, error) {
	root, rootErr := p.rootUsage(wanted)
	node := statsapi.NodeStats{NodeName: p.nodeName, CPU: root.cpuStats(), Memory: root.memoryStats(), Swap: root.swapStats(), IO: root.ioStats()}
	booted, bootErr := p.bootTime()
	node.StartTime = metav1.NewTime(booted)
	errs := []error{rootErr, bootErr}
	addSystemContainer := func(name, cgroup string) {
		if cgroup == "" {
			return
		}
		used, err := p.cgroups.usage(cgroup, wanted)
		errs = append(errs, unlessGone(err))
		if used.isMeasured() {
			node.SystemContainers = append(node.SystemContainers, container{name: name, started: booted}.stats(&used))
		}
	}
	addSystemContainer(statsapi.SystemContainerPods, p.opts.PodsCgroup)
	for _, name := range slices.Sorted(maps.Keys(systemCgroups)) {
		addSystemContainer(name, systemCgroups[name])
	}
	return node, errors.Join(errs...)
}

// rootUsage reads the root cgroup, whose limits are the machine's memory and swap.
func (p *Provider) rootUsage(wanted detail) (usage, error) {
	root, err := p.cgroups.usage("/", wanted)
	if p.cgroups.unified && wanted >= withPressure && root.cpu.pressure == nil {
		err = errors.Join(err, root.readMachinePressure(p.opts.ProcMount))
	}
	machine, machineErr := p.machineMemory()
	if root.memory.workingSet.known {
		root.memory.setLimit(machine.total)
		if wanted >= withSwap {
			root.memory.swap, root.memory.swapLimit = machine.swap.less(machine.freeSwap), machine.swap
		}
	}
	return root, errors.Join(err, machineErr)
}

func (p *Provider) bootTime() (time.Time, error) {
	kernel, err := p.proc.Stat()
	if err != nil {
		return time.Time{}, err
	}
	return time.Unix(int64(kernel.BootTime), 0), nil
}

// systemCgroups is [Options.SystemCgroups] with those of [Options.SystemProcesses].
func (p *Provider) systemCgroups() map[string]string {
	cgroups := map[string]string{}
	maps.Copy(cgroups, p.opts.SystemCgroups)
	for name, pid := range p.opts.SystemProcesses() {
		// Process 1 is taken for a daemon if it has opened that daemon's socket.
		if cgroups[name] == "" && pid > 1 {
			cgroups[name] = p.cgroupOfProcess(pid)
		}
	}
	return cgroups
}

// cgroupOfProcess is empty if no cgroup that can be read sets the process apart from the node.
func (p *Provider) cgroupOfProcess(pid int) string {
	files := openKernelFiles(filepath.Join(p.opts.ProcMount, strconv.Itoa(pid)))
	defer files.close()
	cgroup := p.cgroups.cgroupIn(files.text("cgroup"))
	// One outside the agent's cgroup namespace starts with "/..".
	if cgroup == "/" || cgroup != path.Clean(cgroup) {
		return ""
	}
	return cgroup
}

// addNodeLimits adds the process IDs and the root filesystem.
func (p *Provider) addNodeLimits(node *statsapi.NodeStats) error {
	var pidErr, fsErr error
	node.Rlimit, pidErr = p.processIDs()
	node.Fs, fsErr = fsusage.Of(p.opts.RootDir)
	return errors.Join(pidErr, fsErr)
}

// processIDs counts threads, against the lower of the two limits on them.
func (p *Provider) processIDs() (*statsapi.RlimitStats, error) {
	kernel := openKernelFiles(filepath.Join(p.opts.ProcMount, "sys/kernel"))
	defer kernel.close()
	limit := min(kernel.number("pid_max").n, kernel.number("threads-max").n)
	file := filepath.Join(p.opts.ProcMount, "loadavg")
	load, err := os.ReadFile(file)
	if err := errors.Join(kernel.incomplete(), err); err != nil {
		return nil, err
	}
	var threads int64
	_, counts, _ := strings.Cut(string(load), "/") // 0.20 0.18 0.12 1/80 11206
	if _, err := fmt.Sscan(counts, &threads); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return &statsapi.RlimitStats{Time: metav1.Now(), MaxPID: new(int64(limit)), NumOfRunningProcesses: &threads}, nil
}
