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
// It never waits for the walk of a directory with more than 100 files. Such a volume is
// shown as its last walk found it, and with that walk's time. Until there has been one,
// it is left out, and so is a total of ephemeral storage that it is part of.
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
	// A runtime that hangs is waited for once, and not for each call.
	runtimeCtx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	node, nodeErr := p.nodeStats(withPressure, p.systemCgroups())
	samples, podsErr := p.samplePods(runtimeCtx, withPressure)
	summary := &statsapi.Summary{Node: node, Pods: make([]statsapi.PodStats, len(samples))}
	for i, sample := range samples {
		pod := statsapi.PodStats{
			PodRef: reference(sample.pod), StartTime: metav1.NewTime(sample.started),
			CPU: sample.cpuStats(), Memory: sample.memoryStats(), Swap: sample.swapStats(), IO: sample.ioStats(),
		}
		for _, c := range sample.containers {
			pod.Containers = append(pod.Containers, c.stats(&c.usage))
		}
		summary.Pods[i] = pod
	}
	p.rates.addTo(summary)
	if brief {
		removeIO(summary)
		return summary, errors.Join(nodeErr, podsErr)
	}
	detailsErr := p.addNodeDetails(runtimeCtx, &summary.Node)
	writable, layersErr := p.writableLayers(runtimeCtx, nil)
	podDetailsErr := p.addPodDetails(ctx, summary.Pods, samples, writable)
	if layersErr != nil {
		for i := range summary.Pods {
			summary.Pods[i].EphemeralStorage = nil // It would lack a part.
		}
	}
	return summary, errors.Join(nodeErr, podsErr, detailsErr, layersErr, podDetailsErr)
}

func removeIO(summary *statsapi.Summary) {
	fromContainers := func(containers []statsapi.ContainerStats) {
		for i := range containers {
			containers[i].IO = nil
		}
	}
	summary.Node.IO = nil
	fromContainers(summary.Node.SystemContainers)
	for i := range summary.Pods {
		summary.Pods[i].IO = nil
		fromContainers(summary.Pods[i].Containers)
	}
}

// addNodeDetails adds the network, process IDs and storage.
func (p *Provider) addNodeDetails(ctx context.Context, node *statsapi.NodeStats) error {
	host, hostErr := newTraffic(p.proc.NetDev())
	node.Network = host.stats()
	runtime, runtimeErr := p.runtimeStorage(ctx)
	if runtime.ImageFs != nil {
		node.Runtime = &runtime
	}
	return errors.Join(hostErr, runtimeErr, p.addNodeLimits(node))
}

// addPodDetails adds networks, processes and storage.
func (p *Provider) addPodDetails(ctx context.Context, pods []statsapi.PodStats, samples []*podSample, writable layers) error {
	volumes := p.opts.Volumes(ctx)
	var errs []error
	for i, sample := range samples {
		pod := &pods[i]
		listErr := p.listProcesses(sample)
		network, networkErr := p.podTraffic(sample)
		pod.Network = network.stats()

		var running []container
		var processes uint64
		for _, c := range sample.containers {
			running = append(running, c.container)
			processes += uint64(len(c.pids))
		}
		if processes > 0 { // or else the host can't see them
			pod.ProcessStats = &statsapi.ProcessStats{ProcessCount: &processes}
		}

		storageErr := p.addStorage(pod, sample.pod, running, writable, func(dir string) (*statsapi.FsStats, error) {
			return p.walks.measure(ctx, podDirectory{sample.life, dir})
		})
		pod.VolumeStats = append(pod.VolumeStats, volumes[sample.pod.UID]...)
		errs = append(errs, listErr, networkErr, storageErr)
	}
	// A pod that is between two instances of its container is not listed now, but will be again.
	lives := map[uint64]bool{}
	for snapshot := range p.pods.All() {
		lives[snapshot.Life] = true
	}
	p.walks.keepOnly(lives)
	return errors.Join(errs...)
}
