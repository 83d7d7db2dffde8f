package stats

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// ServeHTTP answers as the kubelet does at /stats/summary, for the node and the
// pods that have a running container. The parameter only_cpu_and_memory=true
// spares it the disks. What fails is logged and left out.
//
// A rate of CPU use is the average since the last request that was at least a
// second earlier, or if there was none since the start.
func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := r.ParseForm(); err != nil { // A POST may have the parameter in its body.
		http.Error(w, "failed to parse form: "+err.Error(), http.StatusBadRequest)
		return
	}
	brief, _ := strconv.ParseBool(r.Form.Get("only_cpu_and_memory"))
	summary, err := p.summary(r.Context(), brief)
	if err != nil && r.Context().Err() == nil {
		logr.FromContextOrDiscard(r.Context()).Error(err, "Failed to measure some usage")
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(summary) // Only the connection can fail.
}

func (p *Provider) summary(ctx context.Context, brief bool) (*statsapi.Summary, error) {
	readNode := p.NodeUsage
	if brief {
		readNode = p.nodeCPUAndMemory
	}
	node, nodeErr := readNode()
	samples, podsErr := p.samplePods(ctx)
	summary := &statsapi.Summary{Node: node, Pods: make([]statsapi.PodStats, len(samples))}
	for i, sample := range samples {
		pod := &summary.Pods[i]
		pod.PodRef, pod.StartTime, pod.CPU, pod.Memory = reference(sample.pod), metav1.NewTime(sample.started), sample.cpu, sample.memory
		for _, c := range sample.containers {
			pod.Containers = append(pod.Containers, c.stats(c.usage))
		}
	}
	p.rates.addTo(summary)
	if brief {
		return summary, errors.Join(nodeErr, podsErr)
	}
	return summary, errors.Join(nodeErr, podsErr, p.addDetails(ctx, summary, samples))
}

func (c container) stats(u usage) statsapi.ContainerStats {
	return statsapi.ContainerStats{Name: c.name, StartTime: metav1.NewTime(c.started), CPU: u.cpu, Memory: u.memory}
}

// addDetails adds networks, processes and storage.
func (p *Provider) addDetails(ctx context.Context, summary *statsapi.Summary, samples []*podSample) error {
	host, hostErr := newTraffic(p.proc.NetDev())
	summary.Node.Network = host.stats()
	runtime, runtimeErr := p.runtimeStorage(ctx)
	if runtime.ImageFs != nil {
		summary.Node.Runtime = &runtime
	}
	writable, layersErr := p.writableLayers(ctx, nil)
	volumes := p.opts.Volumes(ctx)
	errs := []error{hostErr, runtimeErr, layersErr}
	for i, sample := range samples {
		pod := &summary.Pods[i]
		network, err := p.podTraffic(sample)
		pod.Network = network.stats()
		if sample.cgroup != "" {
			pod.ProcessStats = p.processes(sample.cgroup)
		}
		var running []container
		for _, c := range sample.containers {
			running = append(running, c.container)
		}
		errs = append(errs, err, p.addStorage(ctx, pod, sample.pod, running, writable))
		pod.VolumeStats = append(pod.VolumeStats, volumes[sample.pod.UID]...)
	}
	return errors.Join(errs...)
}
