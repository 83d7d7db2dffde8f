package main

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/env"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/status"
)

// addresses are those of the node and of every pod.
var addresses = []netip.Addr{netip.MustParseAddr("127.0.0.1")}

// provider is virtual-kubelet's PodLifecycleHandler and PodNotifier.
type provider struct {
	objects env.Objects
	probes  *prober.Manager
	notify  func(*v1.Pod)

	mu   sync.Mutex
	jobs map[types.UID]*job
}

// job is a pod, with its latest status, and a task for each of its containers.
type job struct {
	pod     *v1.Pod
	tasks   []*task
	deleted bool
}

func newProvider(recorder nodekit.EventRecorder, objects env.Objects) (p *provider, err error) {
	p = &provider{objects: objects, jobs: map[types.UID]*job{}}
	p.probes, err = prober.New(prober.Options{Recorder: recorder, OnChange: p.sync})
	return p, err
}

func (p *provider) NotifyPods(_ context.Context, notify func(*v1.Pod)) { p.notify = notify }

func (p *provider) CreatePod(ctx context.Context, pod *v1.Pod) error {
	if pod.Spec.RestartPolicy != v1.RestartPolicyNever || len(pod.Spec.InitContainers) > 0 {
		return errors.New("spec.restartPolicy must be Never, and spec.initContainers empty")
	}
	j := &job{pod: pod}
	for _, container := range pod.Spec.Containers {
		process, err := env.Resolve(ctx, pod, &container, env.Inputs{Objects: p.objects, PodIPs: addresses, HostIPs: addresses})
		if err != nil {
			return err
		}
		t, err := newTask(container.Name, process)
		if err != nil {
			return err
		}
		j.tasks = append(j.tasks, t)
	}
	for _, t := range j.tasks {
		t.start(func() { p.sync(pod.UID) })
	}
	p.mu.Lock()
	p.jobs[pod.UID] = j
	p.mu.Unlock()
	p.sync(pod.UID)
	return nil
}

func (p *provider) UpdatePod(_ context.Context, pod *v1.Pod) error {
	return p.edit(pod.UID, func(j *job) { pod.Status, j.pod = j.pod.Status, pod })
}

func (p *provider) DeletePod(_ context.Context, pod *v1.Pod) error {
	return p.edit(pod.UID, func(j *job) { j.deleted = true })
}

func (p *provider) edit(uid types.UID, change func(*job)) error {
	defer p.sync(uid)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.jobs[uid] == nil {
		return errdefs.NotFoundf("no pod has the UID %s", uid)
	}
	change(p.jobs[uid])
	return nil
}

// sync is called whenever a pod's spec, tasks or verdicts may have changed.
func (p *provider) sync(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.jobs[uid]
	if j == nil {
		return
	}
	pod, state := j.pod.DeepCopy(), &nodekit.PodState{IPs: addresses}
	for _, t := range j.tasks {
		state.Containers = append(state.Containers, t.observe())
	}

	p.probes.Update(prober.Target{Pod: j.pod, State: state, Terminating: j.deleted})
	verdicts := p.probes.Verdicts(uid)
	pod.Status = *status.Compute(status.Input{
		Pod: j.pod, State: state, Verdicts: verdicts, HostIPs: addresses, Ending: j.deleted, Now: time.Now(),
	})
	p.notify(pod)

	j.pod = pod
	for _, t := range j.tasks {
		if v := verdicts[t.observe().ID]; j.deleted || v.Startup == nodekit.Failing || v.Liveness == nodekit.Failing {
			t.kill()
		}
	}
	if phase := pod.Status.Phase; j.deleted && (phase == v1.PodSucceeded || phase == v1.PodFailed) {
		p.probes.Remove(uid)
		delete(p.jobs, uid)
	}
}

func (p *provider) GetPods(context.Context) (pods []*v1.Pod, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.jobs {
		if !j.deleted {
			pods = append(pods, j.pod.DeepCopy())
		}
	}
	return pods, nil
}

func (p *provider) GetPod(ctx context.Context, namespace, name string) (*v1.Pod, error) {
	pods, err := p.GetPods(ctx)
	if i := slices.IndexFunc(pods, func(pod *v1.Pod) bool { return pod.Namespace == namespace && pod.Name == name }); i >= 0 {
		return pods[i], err
	}
	return nil, errdefs.NotFoundf("no pod %s/%s", namespace, name)
}

func (p *provider) GetPodStatus(ctx context.Context, namespace, name string) (*v1.PodStatus, error) {
	pod, err := p.GetPod(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	return &pod.Status, nil
}
