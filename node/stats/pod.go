package stats

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

// PodUsage returns the CPU, memory and processes of a pod's cgroup, where each
// thread counts as a process. It never asks the runtime. If the pod has no cgroup,
// the error wraps [fs.ErrNotExist].
func (p *Provider) PodUsage(pod *v1.Pod) (statsapi.PodStats, error) {
	stats := statsapi.PodStats{PodRef: reference(pod)}
	cgroup := p.opts.CgroupOfPod(pod)
	if cgroup == "" {
		return stats, fmt.Errorf("the cgroup of pod %s/%s: %w", pod.Namespace, pod.Name, fs.ErrNotExist)
	}
	total, err := p.cgroups.usage(cgroup, cpuAndMemory)
	stats.CPU, stats.Memory = total.cpuStats(), total.memoryStats()
	if threads := p.cgroups.tasks(cgroup); threads.known {
		stats.ProcessStats = &statsapi.ProcessStats{ProcessCount: threads.pointer()}
	}
	return stats, err
}

func reference(pod *v1.Pod) statsapi.PodReference {
	return statsapi.PodReference{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
}

type podSample struct {
	pod     *v1.Pod
	life    uint64
	started time.Time
	cgroup  string // empty if it has none
	usage
	containers []containerSample
}

type containerSample struct {
	container
	cgroup string // empty if the runtime supplied the usage
	usage
	pids []int // empty until listProcesses
}

// samplePods reads the cgroups of the pods that have a running container. As cAdvisor does,
// the fullest detail has those too that have only a sandbox, such as one that is crashing.
// It lists a name only once, because series carry no UID.
func (p *Provider) samplePods(ctx context.Context, wanted detail) ([]*podSample, error) {
	var samples []*podSample
	var errs []error
	byName := map[[2]string]int{}
	for snapshot := range p.pods.All() {
		running := runningContainers(snapshot.Status)
		countsAnyway := wanted == everything && hasSandbox(snapshot.Status)
		if len(running) == 0 && !countsAnyway {
			continue
		}
		sample, err := p.samplePod(snapshot.Pod, running, wanted)
		errs = append(errs, err)
		sample.life = snapshot.Life
		if start := snapshot.Status.StartTime; start != nil {
			sample.started = start.Time
		}
		name := [2]string{snapshot.Pod.Namespace, snapshot.Pod.Name}
		if i, taken := byName[name]; !taken {
			byName[name] = len(samples)
			samples = append(samples, sample)
		} else if !snapshot.Removed { // the other was deleted by force, and is still stopping
			samples[i] = sample
		}
	}
	p.rememberCgroups(samples)
	return samples, errors.Join(append(errs, p.askRuntime(ctx, samples))...)
}

// hasSandbox takes a status, which may be nil.
func hasSandbox(status *v1.PodStatus) bool {
	return status != nil && slices.ContainsFunc(status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodReadyToStartContainers && c.Status == v1.ConditionTrue
	})
}

func (p *Provider) samplePod(pod *v1.Pod, running []container, wanted detail) (*podSample, error) {
	sample := &podSample{pod: pod, containers: make([]containerSample, len(running))}
	var errs []error
	var cgroups map[string]string
	if cgroup := p.opts.CgroupOfPod(pod); cgroup != "" {
		var usageErr, listErr error
		if sample.usage, usageErr = p.cgroups.usage(cgroup, wanted); !isGone(usageErr) {
			sample.cgroup = cgroup
		}
		cgroups, listErr = p.cgroupsOf(cgroup, running)
		errs = append(errs, unlessGone(usageErr), unlessGone(listErr))
	}
	for i, c := range running {
		found := &sample.containers[i]
		found.container = c
		cgroup, ok := cgroups[c.id]
		if !ok {
			continue
		}
		used, err := p.cgroups.usage(cgroup, wanted)
		errs = append(errs, unlessGone(err))
		// Some sandboxed runtimes make a cgroup in which nothing ever runs.
		if used.isMeasured() && used.cpu.total.n > 0 {
			found.cgroup, found.usage = cgroup, used
		}
	}
	return sample, errors.Join(errs...)
}

// cgroupsOf returns a map in which to look up the cgroups of a pod's containers, by their IDs.
func (p *Provider) cgroupsOf(podCgroup string, running []container) (map[string]string, error) {
	remembered := ptr.Deref(p.containerCgroups.Load(), nil)
	for _, c := range running {
		if remembered[c.id] == "" {
			return p.cgroups.containers(podCgroup)
		}
	}
	return remembered, nil
}

func (p *Provider) rememberCgroups(samples []*podSample) {
	cgroups := make(map[string]string, len(samples))
	for _, pod := range samples {
		for i := range pod.containers {
			cgroups[pod.containers[i].id] = pod.containers[i].cgroup
		}
	}
	p.containerCgroups.Store(&cgroups)
}
