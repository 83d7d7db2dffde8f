package stats

import (
	"errors"
	"fmt"
	"path/filepath"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/cpuset"
)

// machineMemory is in bytes.
type machineMemory struct{ total, swap, freeSwap figure }

func (p *Provider) machineMemory() (machineMemory, error) {
	info, err := p.proc.Meminfo()
	if err == nil && info.MemTotalBytes == nil {
		err = errors.New("meminfo has no MemTotal")
	}
	return machineMemory{figureOf(info.MemTotalBytes), figureOf(info.SwapTotalBytes), figureOf(info.SwapFreeBytes)}, err
}

// topology counts what is online.
type topology struct {
	online               string // such as "0-7"
	cpus, cores, sockets figure
}

func (p *Provider) currentTopology() (topology, error) {
	files := openKernelFiles(filepath.Join(p.opts.SysMount, "devices/system/cpu"))
	defer files.close()
	online := files.text("online")
	if err := files.incomplete(); err != nil {
		return topology{}, err
	}
	if last := p.topology.Load(); last != nil && last.online == online {
		return *last, nil
	}
	cpus, err := cpuset.Parse(online)
	if err != nil {
		return topology{}, fmt.Errorf("%s/online: %w", files.dir, err)
	}
	cores, sockets := sets.New[string](), sets.New[string]()
	for _, cpu := range cpus.List() {
		cores.Insert(files.text(fmt.Sprintf("cpu%d/topology/thread_siblings_list", cpu)))
		sockets.Insert(files.text(fmt.Sprintf("cpu%d/topology/physical_package_id", cpu)))
	}
	found := topology{online: online, cpus: known(uint64(cpus.Size()))}
	if files.incomplete() != nil {
		return found, files.err
	}
	found.cores, found.sockets = known(uint64(cores.Len())), known(uint64(sockets.Len()))
	p.topology.Store(&found)
	return found, nil
}
