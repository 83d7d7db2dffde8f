package stats

import (
	"maps"
	"slices"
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

// podTraffic is empty unless the host can see a process of the pod, which listProcesses has listed.
func (p *Provider) podTraffic(pod *podSample) (traffic, error) {
	for i := range pod.containers {
		for _, pid := range pod.containers[i].pids {
			process, err := p.proc.Proc(pid)
			if err != nil {
				continue
			}
			if t, err := newTraffic(process.NetDev()); !isGone(err) {
				return t, err
			}
		}
	}
	return traffic{}, nil
}
