package stats

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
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
	total, err := p.cgroups.usage(cgroup)
	stats.CPU, stats.Memory, stats.ProcessStats = total.cpu, total.memory, p.processes(cgroup)
	return stats, err
}

func reference(pod *v1.Pod) statsapi.PodReference {
	return statsapi.PodReference{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
}

// processes is nil without the pids controller.
func (p *Provider) processes(cgroup string) *statsapi.ProcessStats {
	count, err := p.cgroups.tasks(cgroup)
	if err != nil {
		return nil
	}
	return &statsapi.ProcessStats{ProcessCount: &count}
}

type podSample struct {
	pod     *v1.Pod
	started time.Time
	cgroup  string // empty if it has none
	usage
	containers []containerSample
}

type containerSample struct {
	container
	cgroup string // empty if the runtime supplied the usage
	usage
}

// samplePods reads the CPU and memory of the pods that have a running container.
// It lists a name only once, because series carry no UID.
func (p *Provider) samplePods(ctx context.Context) ([]*podSample, error) {
	var samples []*podSample
	var errs []error
	byName := map[[2]string]int{}
	for snapshot := range p.pods.All() {
		running := runningContainers(snapshot.Status)
		if len(running) == 0 {
			continue
		}
		sample, err := p.samplePod(snapshot.Pod, running)
		errs = append(errs, err)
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
	return samples, errors.Join(append(errs, p.askRuntime(ctx, samples))...)
}

func (p *Provider) samplePod(pod *v1.Pod, running []container) (*podSample, error) {
	sample := &podSample{pod: pod}
	var errs []error
	var cgroups map[string]string
	if cgroup := p.opts.CgroupOfPod(pod); cgroup != "" {
		var usageErr, listErr error
		if sample.usage, usageErr = p.cgroups.usage(cgroup); usageErr == nil {
			sample.cgroup = cgroup
		}
		cgroups, listErr = p.cgroups.containers(cgroup)
		errs = append(errs, unlessGone(usageErr), unlessGone(listErr))
	}
	for _, c := range running {
		found := containerSample{container: c}
		if cgroup, ok := cgroups[c.id]; ok {
			used, err := p.cgroups.usage(cgroup)
			errs = append(errs, unlessGone(err))
			// Some sandboxed runtimes make a cgroup in which nothing ever runs.
			if err == nil && *used.cpu.UsageCoreNanoSeconds > 0 {
				found.cgroup, found.usage = cgroup, used
			}
		}
		sample.containers = append(sample.containers, found)
	}
	return sample, errors.Join(errs...)
}
