package stats

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/fsusage"
)

// NodeUsage returns the node's CPU, memory, process IDs and root filesystem, and
// as system containers the CPU and memory of [Options.PodsCgroup] and
// [Options.SystemCgroups]. It reads a few kernel files, and never asks the runtime.
func (p *Provider) NodeUsage() (statsapi.NodeStats, error) {
	node, nodeErr := p.nodeCPUAndMemory()
	var pidErr, fsErr error
	node.Rlimit, pidErr = p.processIDs()
	node.Fs, fsErr = fsusage.Of(p.opts.RootDir)
	return node, errors.Join(nodeErr, pidErr, fsErr)
}

func (p *Provider) nodeCPUAndMemory() (statsapi.NodeStats, error) {
	root, rootErr := p.cgroups.usage("/")
	node := statsapi.NodeStats{NodeName: p.nodeName, CPU: root.cpu, Memory: root.memory}
	kernel, bootErr := p.proc.Stat()
	if bootErr == nil {
		node.StartTime = metav1.NewTime(time.Unix(int64(kernel.BootTime), 0))
	}
	capacity, capacityErr := p.memoryCapacity()
	if capacityErr == nil && root.memory != nil {
		root.memory.AvailableBytes = new(minus(capacity, *root.memory.WorkingSetBytes))
	}
	errs := []error{rootErr, bootErr, capacityErr}
	addSystemContainer := func(name, cgroup string) {
		if cgroup == "" {
			return
		}
		used, err := p.cgroups.usage(cgroup)
		if errs = append(errs, unlessGone(err)); err == nil {
			node.SystemContainers = append(node.SystemContainers, container{name: name, started: node.StartTime.Time}.stats(used))
		}
	}
	addSystemContainer(statsapi.SystemContainerPods, p.opts.PodsCgroup)
	for _, name := range slices.Sorted(maps.Keys(p.opts.SystemCgroups)) {
		addSystemContainer(name, p.opts.SystemCgroups[name])
	}
	return node, errors.Join(errs...)
}

func (p *Provider) memoryCapacity() (uint64, error) {
	info, err := p.proc.Meminfo()
	if err == nil && info.MemTotalBytes == nil {
		err = errors.New("meminfo has no MemTotal")
	}
	return ptr.Deref(info.MemTotalBytes, 0), err
}

// processIDs counts threads, against the lower of the two limits on them.
func (p *Provider) processIDs() (*statsapi.RlimitStats, error) {
	kernel := kernelFiles{dir: filepath.Join(p.opts.ProcMount, "sys/kernel")}
	limit := min(kernel.number("pid_max"), kernel.number("threads-max"))
	path := filepath.Join(p.opts.ProcMount, "loadavg")
	load, err := os.ReadFile(path)
	if err := errors.Join(kernel.err, err); err != nil {
		return nil, err
	}
	var threads int64
	_, counts, _ := strings.Cut(string(load), "/") // 0.20 0.18 0.12 1/80 11206
	if _, err := fmt.Sscan(counts, &threads); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &statsapi.RlimitStats{Time: metav1.Now(), MaxPID: new(int64(limit)), NumOfRunningProcesses: &threads}, nil
}
