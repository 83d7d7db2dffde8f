package image

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	crierrors "k8s.io/cri-api/pkg/errors"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/observe"
)

const (
	// failureShown is how long ErrImagePull is shown before ImagePullBackOff.
	failureShown = 5 * time.Second
	// recheckPeriod is how often an absent image is looked for. Someone else may
	// pull or load it, and no event tells of that.
	recheckPeriod = 15 * time.Second
)

// request is a need of an image.
type request struct {
	// pod is nil if the image is for the node itself.
	pod *v1.Pod
	// container is empty if the image is for something else.
	container string
	name      name
	policy    v1.PullPolicy
	sandbox   nodekit.SandboxOptions
	// early is set if the request is that of an early pull.
	early *earlyPull
}

// pullOutcome is how a request's pull has ended.
type pullOutcome struct {
	image *runtimeapi.Image
	err   error
	// took is the runtime's time, and waited includes that for credentials and a turn.
	took, waited time.Duration
}

// ensure serves a pod's request for the image of that name.
func (m *Manager) ensure(ctx context.Context, r *request, written string) (nodekit.Image, error) {
	events := event.Container(m.opts.Recorder, r.pod, r.container)
	var err error
	if r.name, err = parseName(written); err != nil {
		events.Warningf("InspectFailed", "Failed to apply default image tag %q: %v", written, err)
		return nodekit.Image{}, waitError("InvalidImageName", pullBackOff.Max, err)
	}
	defer m.usage.want(r.name.full)()
	early := m.early.take(r)
	if early != nil {
		defer early.cancel()
	}

	if r.policy == v1.PullAlways && m.maySkipPull(r) {
		r.policy = v1.PullIfNotPresent
	}
	if r.policy != v1.PullAlways {
		// An image that the pod may not use counts as absent, so the pod learns nothing of it.
		image, err := m.lookUpAndHold(ctx, r, r.name.tagged, m.mayUse)
		switch {
		case err != nil:
			return nodekit.Image{}, inspectError(ctx, events, r, err)
		case image != nil:
			m.reportPresent(events, r, image, early)
			return runnable(image), nil
		case r.policy == v1.PullNever:
			err := fmt.Errorf("Container image %q is not present with pull policy of Never", written) //nolint:staticcheck // The kubelet's words.
			events.Warningf("ErrImageNeverPull", "%v", err)
			events.Warningf("Failed", "Error: ErrImageNeverPull")
			return nodekit.Image{}, waitError("ErrImageNeverPull", recheckPeriod, err)
		}
	}

	if wait, cause, first := m.backOffs.remaining(r.pod.UID, r.name.full); wait > 0 {
		if first {
			events.Normalf("BackOff", "Back-off pulling image %q", written)
		}
		err := fmt.Errorf("Back-off pulling image %q: %s: %w", written, cause.Reason, cause.Err) //nolint:staticcheck // The kubelet's words.
		backOff := waitError("ImagePullBackOff", min(wait, recheckPeriod), err)
		backOff.NextTry = time.Now().Add(wait)
		return nodekit.Image{}, backOff
	}
	events.Normalf("Pulling", "Pulling image %q", written)
	if early != nil {
		return m.conclude(ctx, events, r, m.pullAfter(ctx, r, early))
	}
	return m.conclude(ctx, events, r, m.timedPull(ctx, r))
}

// pullAfter waits for the request's early pull, and then pulls if there is still a need.
func (m *Manager) pullAfter(ctx context.Context, r *request, early *earlyPull) pullOutcome {
	// A later container has waited for others, which may have moved the tag or opened the way
	// to the registry. So only the first adopts a pull that is under way, whatever comes of it.
	state, _ := early.progress()
	isAdopted := early.isFirst && state == earlyPulling

	early.markNeeded()
	if err := observe.Nested(ctx, r.pullOperation(), early.awaitOrOvertake); err != nil {
		return pullOutcome{err: err}
	}
	_, earlier := early.progress()
	if earlier == nil {
		return m.timedPull(ctx, r)
	}
	if earlier.err != nil {
		if isAdopted {
			return *earlier
		}
		return m.timedPull(ctx, r)
	}
	if isAdopted || r.policy != v1.PullAlways {
		if image, _ := m.lookUpAndHold(ctx, r, earlier.image.GetId(), m.mayUse); image != nil {
			return *earlier
		}
	}
	// The download was the early pull's, and is reported with this one.
	outcome := m.timedPull(ctx, r)
	outcome.took += earlier.took
	outcome.waited += earlier.waited
	return outcome
}

func (r *request) pullOperation() nodekit.Operation {
	return nodekit.Operation{Kind: nodekit.OperationImage, Name: "Pull", Subject: r.name.written}
}

func (m *Manager) timedPull(ctx context.Context, r *request) (o pullOutcome) {
	began := time.Now()
	o.err = observe.Nested(ctx, r.pullOperation(), func(ctx context.Context) (err error) {
		o.image, o.took, err = m.pull(ctx, r)
		return err
	})
	o.waited = time.Since(began)
	return o
}

// conclude records a pull's events and back-off, and returns the answer to its request.
func (m *Manager) conclude(ctx context.Context, events event.Subject, r *request, o pullOutcome) (nodekit.Image, error) {
	if ctx.Err() != nil {
		return nodekit.Image{}, ctx.Err()
	}
	if failure, ok := errors.AsType[uninspectableError](o.err); ok {
		return nodekit.Image{}, inspectError(ctx, events, r, failure.cause)
	}
	if o.err != nil {
		events.Warningf("Failed", "Failed to pull image %q: %v", r.name.written, o.err)
		failure := waitError(pullFailureReason(o.err), failureShown, o.err)
		failure.NextTry = m.backOffs.failed(r.pod.UID, r.name.full, failure)
		return nodekit.Image{}, failure
	}
	m.backOffs.succeeded(r.pod.UID, r.name.full)
	m.reportPulled(events, r, o)
	return runnable(o.image), nil
}

// reportPresent records the events of an image that was on the node at its container's turn.
func (m *Manager) reportPresent(events event.Subject, r *request, image *runtimeapi.Image, early *earlyPull) {
	if early != nil {
		if o := early.outcomeWith(image); o != nil {
			events.Normalf("Pulling", "Pulling image %q", r.name.written)
			m.reportPulled(events, r, *o)
			return
		}
	}
	events.Normalf("Pulled", "Container image %q already present on machine", r.name.written)
}

func (m *Manager) reportPulled(events event.Subject, r *request, o pullOutcome) {
	if m.opts.OnPull != nil {
		m.opts.OnPull(o.image.GetSize(), o.waited)
	}
	events.Normalf("Pulled", "Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.",
		r.name.written, o.took.Truncate(time.Millisecond), o.waited.Truncate(time.Millisecond), o.image.GetSize())
}

func (m *Manager) maySkipPull(r *request) bool {
	return m.opts.MaySkipPull != nil && m.opts.MaySkipPull(r.pod, r.name.written)
}

// An imageCheck reports whether a request may have an image that is on the node.
type imageCheck func(context.Context, *request, *runtimeapi.Image) bool

// lookUpAndHold keeps an image from garbage collection, if a pod needs it now. It returns
// nil if the image is absent, or not allowed.
func (m *Manager) lookUpAndHold(ctx context.Context, r *request, ref string, allowed imageCheck) (*runtimeapi.Image, error) {
	for {
		removals := m.usage.removalCount()
		image, err := m.lookUp(ctx, r, ref)
		if err != nil || image == nil || !allowed(ctx, r, image) {
			return nil, err
		}
		if r.pod == nil || r.early != nil {
			return image, nil
		}
		held, err := m.usage.hold(ctx, r.pod.UID, r.holder(), image.GetId(), removals)
		if err != nil || held {
			return image, err
		}
	}
}

func anyImage(context.Context, *request, *runtimeapi.Image) bool { return true }

// lookUp returns nil if the image is absent.
func (m *Manager) lookUp(ctx context.Context, r *request, ref string) (*runtimeapi.Image, error) {
	response, err := m.client.ImageService().ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: r.imageSpec(ref)})
	return response.GetImage(), err
}

// holder makes a container hold only its latest image, and anything else all that
// it asks for.
func (r *request) holder() holder {
	if r.container != "" {
		return holder{container: r.container}
	}
	return holder{reference: r.name.written}
}

func (r *request) imageSpec(ref string) *runtimeapi.ImageSpec {
	spec := &runtimeapi.ImageSpec{Image: ref, UserSpecifiedImage: r.name.written, RuntimeHandler: r.sandbox.RuntimeHandler}
	if r.pod != nil {
		spec.Annotations = r.pod.Annotations
	}
	return spec
}

// sandboxConfig has what runtimes read of a sandbox for a pull: CRI-O chooses a
// signature policy by namespace and may pull in the pod's cgroup, and containerd
// may choose a snapshotter by annotation.
func (r *request) sandboxConfig() *runtimeapi.PodSandboxConfig {
	if r.pod == nil {
		return nil
	}
	annotations := map[string]string{}
	maps.Copy(annotations, r.pod.Annotations)
	maps.Copy(annotations, r.sandbox.Annotations)
	return &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Namespace: r.pod.Namespace, Name: r.pod.Name, Uid: string(r.pod.UID)},
		Labels:   r.pod.Labels, Annotations: annotations,
		Linux: &runtimeapi.LinuxPodSandboxConfig{CgroupParent: r.sandbox.CgroupParent},
	}
}

func runnable(image *runtimeapi.Image) nodekit.Image {
	if uid := image.GetUid(); uid != nil {
		return nodekit.Image{Ref: image.GetId(), User: strconv.FormatInt(uid.GetValue(), 10)}
	}
	return nodekit.Image{Ref: image.GetId(), User: image.GetUsername()}
}

// pullFailureReason reads the reasons that a runtime may put at the head of its message.
func pullFailureReason(err error) string {
	for _, known := range []error{crierrors.ErrRegistryUnavailable, crierrors.ErrSignatureValidationFailed} {
		if strings.HasPrefix(err.Error(), known.Error()) {
			return known.Error()
		}
	}
	return "ErrImagePull"
}

func inspectError(ctx context.Context, events event.Subject, r *request, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	message := status.Convert(err).Message()
	events.Warningf("InspectFailed", "Failed to inspect image %q: %s", r.name.written, message)
	return waitError("ImageInspectError", 0, fmt.Errorf("inspect image %q: %s", r.name.written, message))
}

func waitError(reason string, retryAfter time.Duration, err error) *nodekit.WaitError {
	return &nodekit.WaitError{Reason: reason, Err: err, RetryAfter: retryAfter, Quiet: true}
}
