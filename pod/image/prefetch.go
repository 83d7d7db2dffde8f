package image

import (
	"context"
	"sync"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// PrefetchOptions configure a [Prefetcher].
type PrefetchOptions struct {
	// AwaitSandbox holds a pod's pulls back until its sandbox is made. Set it if a hook gives
	// sandboxes a runtime handler or annotations, which may change how the runtime pulls.
	// A pod with a RuntimeClass always waits.
	AwaitSandbox bool
}

// A Prefetcher is a hook that begins all of a new pod's pulls at once, so that they overlap
// its volumes, sandbox and init containers. It must come just before its [Manager], which
// must be running. Don't use it where a hook changes or vets images before they are pulled.
type Prefetcher struct {
	images *Manager
	opts   PrefetchOptions
}

// Prefetcher returns the hook that pulls ahead for this manager.
func (m *Manager) Prefetcher(opts PrefetchOptions) *Prefetcher { return &Prefetcher{m, opts} }

// HookName implements [nodekit.Hook].
func (*Prefetcher) HookName() string { return "prefetch" }

// RestorePod implements [nodekit.Restorer]. Nothing is pulled ahead for such a pod.
func (p *Prefetcher) RestorePod(_ context.Context, args nodekit.RestoreArgs) {
	p.images.early.add(args.Pod.UID, nil)
}

// PreparePod implements [nodekit.Preparer]. It does not wait for the pulls.
func (p *Prefetcher) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	if !p.opts.AwaitSandbox && args.Pod.Spec.RuntimeClassName == nil {
		p.begin(ctx, args.Pod, nodekit.SandboxOptions{})
	}
	return p.UpdatePod(ctx, args)
}

// ConfigureContainer implements [nodekit.ContainerConfigurer]. It changes nothing, but
// begins the pulls of a pod that had to wait for its sandbox.
func (p *Prefetcher) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	if args.Sandbox != nil {
		p.begin(ctx, args.Pod, *args.Sandbox)
	}
	return nil
}

// UpdatePod implements [nodekit.PodUpdater]. It ends the pulls that the pod no longer needs.
func (p *Prefetcher) UpdatePod(_ context.Context, args nodekit.PodArgs) error {
	needed := map[string]bool{}
	for _, r := range requestsOf(args.Pod) {
		needed[r.name.written] = true
	}
	p.images.early.cancelAllBut(args.Pod.UID, needed)
	return nil
}

// ReleasePod implements [nodekit.Releaser]. It ends the pod's pulls, and waits for that.
func (p *Prefetcher) ReleasePod(ctx context.Context, args nodekit.EndArgs) error {
	return p.images.early.remove(ctx, args.UID)
}

// begin starts a pod's pulls, unless it has done so before.
func (p *Prefetcher) begin(ctx context.Context, pod *v1.Pod, sandbox nodekit.SandboxOptions) {
	m := p.images
	if m.early.has(pod.UID) {
		return
	}
	var pulls []*earlyPull
	for _, r := range requestsOf(pod) {
		r.sandbox = sandbox
		pulls = append(pulls, newEarlyPull(r, m.puller.now()))
	}
	if !m.early.add(pod.UID, pulls) {
		return
	}
	m.background.Go(func(running context.Context) {
		// The pulls outlast the hook's call, but are still logged and traced as the pod's.
		ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(running, cancel)()
		m.pullEarly(ctx, pulls)
	})
}

// pullEarly runs a pod's pulls side by side. Each takes its place in the queue before the
// next, so that the image which is needed first comes first.
func (m *Manager) pullEarly(ctx context.Context, pulls []*earlyPull) {
	var running sync.WaitGroup
	defer running.Wait()
	for _, early := range pulls {
		queued := make(chan struct{})
		early.request.onQueued = sync.OnceFunc(func() { close(queued) })
		running.Go(func() {
			defer early.request.onQueued()
			early.run(ctx, m.pullIfAbsent)
		})
		<-queued
	}
}

// pullIfAbsent returns nil if there is nothing to pull. Under the policy Always too, it is
// the layers that are worth fetching ahead: the tag is resolved again for the start.
func (m *Manager) pullIfAbsent(ctx context.Context, r *request) *pullOutcome {
	defer m.usage.want(r.name.full)()
	image, err := m.lookUp(ctx, r, r.name.tagged)
	if err != nil {
		return nil // The container reports that, if it lasts.
	}
	if image != nil && (r.policy == v1.PullAlways || m.mayUse(ctx, r, image)) {
		return nil
	}
	return new(m.timedPull(ctx, r))
}

// requestsOf returns a request for each image that may be pulled for a pod, in the order of
// need. Ephemeral containers start at once, and so gain nothing.
func requestsOf(pod *v1.Pod) (requests []*request) {
	seen := map[string]bool{}
	add := func(written, container string, policy v1.PullPolicy, isFirst bool) {
		name, err := parseName(written)
		if err != nil || policy == v1.PullNever || seen[written] {
			return
		}
		seen[written] = true
		requests = append(requests, &request{pod: pod, container: container, name: name, policy: policy, isFirst: isFirst})
	}
	sources := map[string]*v1.ImageVolumeSource{}
	for _, volume := range pod.Spec.Volumes {
		sources[volume.Name] = volume.Image
	}
	isFirst := true
	for c := range podspec.All(pod) {
		if c.Kind == podspec.Ephemeral {
			break
		}
		add(c.Image, c.Name, c.ImagePullPolicy, isFirst)
		isFirst = false
		for _, mount := range c.VolumeMounts {
			if source := sources[mount.Name]; source != nil {
				add(source.Reference, "", source.PullPolicy, false)
			}
		}
	}
	return requests
}
