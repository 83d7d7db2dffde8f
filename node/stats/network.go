package stats

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// traffic is what has crossed the interfaces of a network namespace.
type traffic struct {
	time       time.Time
	interfaces []procfs.NetDevLine
}

// newTraffic leaves out loopback, and the host's ends of pods' links.
func newTraffic(devices procfs.NetDev, err error) (traffic, error) {
	t := traffic{time: time.Now()}
	for _, name := range slices.Sorted(maps.Keys(devices)) {
		if name != "lo" && !strings.HasPrefix(name, "veth") {
			t.interfaces = append(t.interfaces, devices[name])
		}
	}
	return t, err
}

func (t traffic) stats() *statsapi.NetworkStats {
	if len(t.interfaces) == 0 {
		return nil
	}
	network := &statsapi.NetworkStats{Time: metav1.NewTime(t.time)}
	for _, line := range t.interfaces {
		stats := statsapi.InterfaceStats{
			Name: line.Name, RxBytes: &line.RxBytes, RxErrors: &line.RxErrors, TxBytes: &line.TxBytes, TxErrors: &line.TxErrors,
		}
		if network.Interfaces = append(network.Interfaces, stats); line.Name == "eth0" {
			network.InterfaceStats = stats
		}
	}
	return network
}

// podTraffic is empty unless the host can see a process of the pod. Those of its containers
// are the ones that listProcesses has listed.
func (p *Provider) podTraffic(pod *podSample) (traffic, error) {
	var pids []int
	for i := range pod.containers {
		pids = append(pids, pod.containers[i].pids...)
	}
	if len(pod.containers) == 0 && pod.cgroup != "" {
		pids = p.sandboxProcesses(pod)
	}
	for _, pid := range pids {
		process, err := p.proc.Proc(pid)
		if err != nil {
			continue
		}
		if t, err := newTraffic(process.NetDev()); !isGone(err) {
			return t, err
		}
	}
	return traffic{}, nil
}

// sandboxProcesses lists those in a pod's cgroup that are on its network. A runtime may keep
// helpers of its own there, which are on the host's.
func (p *Provider) sandboxProcesses(pod *podSample) []int {
	pids, _ := p.cgroups.processes(pod.cgroup) // Any one will do.
	if pod.pod.Spec.HostNetwork {
		return pids
	}
	networkOf := func(process string) string {
		namespace, _ := os.Readlink(filepath.Join(p.opts.ProcMount, process, "ns/net"))
		return namespace
	}
	host := networkOf("self")
	return slices.DeleteFunc(pids, func(pid int) bool { return networkOf(strconv.Itoa(pid)) == host })
}
