package image

import (
	"context"
	"iter"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// maxEarlyPulls is how many early pulls run at once where the node has no lower limit. More
// would take the bandwidth and the registry's rate limit from the pulls that are needed now.
const maxEarlyPulls = 4

// PrefetchOptions configure a [Prefetcher].
type PrefetchOptions struct {
	// AwaitSandbox holds a pod's pulls back until its sandbox is made. Set it if a hook gives
	// sandboxes a runtime handler or annotations, which may change how the runtime pulls,
	// or if the runtime is to pull in the pod's cgroup. A pod with a RuntimeClass always waits.
	AwaitSandbox bool
}

// A Prefetcher is a hook that begins a new pod's pulls early, so that they overlap
// its volumes, sandbox and init containers. It must come just before its [Manager], which
// must be running. Don't use it where a hook changes or vets images before they are pulled.
type Prefetcher struct {
	images *Manager
	opts   PrefetchOptions
}

// Prefetcher returns the hook that pulls early for this manager.
func (m *Manager) Prefetcher(opts PrefetchOptions) *Prefetcher { return &Prefetcher{m, opts} }

// HookName implements [nodekit.Hook].
func (*Prefetcher) HookName() string { return "prefetch" }

// RestorePod implements [nodekit.Restorer]. Such a pod has no early pulls.
func (p *Prefetcher) RestorePod(_ context.Context, args nodekit.RestoreArgs) {
	p.images.early.forgo(args.Pod.UID)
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
	wanted := map[string]bool{}
	if args.Pod.DeletionTimestamp == nil {
		for r := range requestsOf(args.Pod) {
			wanted[r.name.written] = true
		}
	}
	p.images.early.cancelAllBut(args.Pod.UID, wanted)
	return nil
}

// ReleasePod implements [nodekit.Releaser]. It ends the pod's pulls, and waits for that.
func (p *Prefetcher) ReleasePod(ctx context.Context, args nodekit.EndArgs) error {
	return p.images.early.remove(ctx, args.UID)
}

// begin queues a pod's pulls, unless it has done so before.
func (p *Prefetcher) begin(ctx context.Context, pod *v1.Pod, sandbox nodekit.SandboxOptions) {
	m := p.images
	pulls := m.early.addOnce(pod.UID, func() (pulls []*earlyPull) {
		for r, isFirst := range requestsOf(pod) {
			r.sandbox = sandbox
			pulls = append(pulls, newEarlyPull(r, isFirst))
		}
		return pulls
	})
	for _, early := range pulls {
		ticket := m.earlySlots.Join(early.request.priority())
		m.background.Go(func(running context.Context) {
			defer context.AfterFunc(running, early.cancel)()
			// The pull outlasts the hook's call, but is still logged and traced as the pod's.
			m.pullEarly(context.WithoutCancel(ctx), early, ticket)
		})
	}
}

// needsDownload reports whether the image is absent, or is not for this pod.
func (m *Manager) needsDownload(ctx context.Context, r *request) bool {
	image, err := m.lookUp(ctx, r, r.name.tagged)
	switch {
	case err != nil:
		return false // The container reports that, if it lasts.
	case image == nil:
		return true
	default:
		return r.policy != v1.PullAlways && !m.mayUse(ctx, r, image)
	}
}

// requestsOf yields a request for each image that may be pulled for a pod, in the order of
// need, and whether it is that of the first container. Ephemeral containers start at once,
// and so gain nothing.
func requestsOf(pod *v1.Pod) iter.Seq2[request, bool] {
	return func(yield func(request, bool) bool) {
		seen := map[string]bool{}
		offer := func(written, container string, policy v1.PullPolicy, isFirst bool) bool {
			name, err := parseName(written)
			if err != nil || policy == v1.PullNever || seen[written] {
				return true
			}
			seen[written] = true
			return yield(request{pod: pod, container: container, name: name, policy: policy}, isFirst)
		}
		sources := map[string]*v1.ImageVolumeSource{}
		for _, volume := range pod.Spec.Volumes {
			sources[volume.Name] = volume.Image
		}
		isFirst := true
		for c := range podspec.All(pod) {
			if c.Kind == podspec.Ephemeral || !offer(c.Image, c.Name, c.ImagePullPolicy, isFirst) {
				return
			}
			isFirst = false
			for _, mount := range c.VolumeMounts {
				if source := sources[mount.Name]; source != nil && !offer(source.Reference, "", source.PullPolicy, false) {
					return
				}
			}
		}
	}
}
