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
)

const (
	// failureShown is how long ErrImagePull is shown before ImagePullBackOff.
	failureShown = 5 * time.Second
	// recheckPeriod is how often an absent image is looked for. Someone else may
	// pull or load it, and no event tells of that.
	recheckPeriod = 15 * time.Second
)

// request is a pod's need of an image.
type request struct {
	pod *v1.Pod
	// container is empty if the image is for something else.
	container string
	image     string
	policy    v1.PullPolicy
	sandbox   nodekit.SandboxOptions
}

func (m *Manager) ensure(ctx context.Context, r *request) (nodekit.Image, error) {
	events := event.Container(m.opts.Recorder, r.pod, r.container)
	name, err := parseName(r.image)
	if err != nil {
		events.Warningf("InspectFailed", "Failed to apply default image tag %q: %v", r.image, err)
		return nodekit.Image{}, waitError("InvalidImageName", maxBackOff, err)
	}
	defer m.usage.want(name.full)()

	if r.policy != v1.PullAlways {
		image, err := m.claim(ctx, r, name.tagged)
		switch {
		case err != nil:
			return nodekit.Image{}, inspectError(ctx, events, r, err)
		case image != nil:
			events.Normalf("Pulled", "Container image %q already present on machine", r.image)
			return runnable(image), nil
		case r.policy == v1.PullNever:
			err := fmt.Errorf("Container image %q is not present with pull policy of Never", r.image) //nolint:staticcheck // The kubelet's words.
			events.Warningf("ErrImageNeverPull", "%v", err)
			return nodekit.Image{}, waitError("ErrImageNeverPull", recheckPeriod, err)
		}
	}

	if wait, cause, first := m.backOffs.remaining(r.pod.UID, name.full); wait > 0 {
		if first {
			events.Normalf("BackOff", "Back-off pulling image %q", r.image)
		}
		err := fmt.Errorf("Back-off pulling image %q: %s: %w", r.image, cause.Reason, cause.Err) //nolint:staticcheck // The kubelet's words.
		return nodekit.Image{}, waitError("ImagePullBackOff", min(wait, recheckPeriod), err)
	}
	return m.pullFor(ctx, events, r, name)
}

func (m *Manager) pullFor(ctx context.Context, events event.Subject, r *request, name name) (nodekit.Image, error) {
	events.Normalf("Pulling", "Pulling image %q", r.image)
	began := time.Now()
	pulled, err := m.puller.pull(ctx, r.imageSpec(name.tagged), r.sandboxConfig(), m.keychain.credentials(ctx, r.pod, name.repository))
	var image *runtimeapi.Image
	if err == nil {
		if image, err = m.claim(ctx, r, pulled.ref); err != nil {
			return nodekit.Image{}, inspectError(ctx, events, r, err)
		}
		if image == nil {
			err = errors.New("the image was removed as soon as it was pulled")
		}
	}
	if ctx.Err() != nil {
		return nodekit.Image{}, ctx.Err()
	}
	if err != nil {
		events.Warningf("Failed", "Failed to pull image %q: %v", r.image, err)
		failure := waitError(pullFailureReason(err), failureShown, err)
		m.backOffs.failed(r.pod.UID, name.full, failure)
		return nodekit.Image{}, failure
	}
	m.backOffs.succeeded(r.pod.UID, name.full)
	events.Normalf("Pulled", "Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.",
		r.image, pulled.took.Truncate(time.Millisecond), time.Since(began).Truncate(time.Millisecond), image.GetSize())
	return runnable(image), nil
}

// claim looks an image up and holds it for the pod. It returns nil if it is absent.
func (m *Manager) claim(ctx context.Context, r *request, ref string) (*runtimeapi.Image, error) {
	// A container holds only its latest image, and anything else all that it asks for.
	holder := holder{container: r.container}
	if r.container == "" {
		holder.reference = r.image
	}
	for {
		removals := m.usage.removalCount()
		response, err := m.client.ImageService().ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: r.imageSpec(ref)})
		image := response.GetImage()
		if err != nil || image == nil {
			return nil, err
		}
		held, err := m.usage.hold(ctx, r.pod.UID, holder, image.GetId(), removals)
		if err != nil || held {
			return image, err
		}
	}
}

func (r *request) imageSpec(ref string) *runtimeapi.ImageSpec {
	return &runtimeapi.ImageSpec{Image: ref, UserSpecifiedImage: r.image, Annotations: r.pod.Annotations, RuntimeHandler: r.sandbox.RuntimeHandler}
}

// sandboxConfig has what runtimes read of a sandbox for a pull: CRI-O chooses a
// signature policy by namespace and may pull in the pod's cgroup, and containerd
// may choose a snapshotter by annotation.
func (r *request) sandboxConfig() *runtimeapi.PodSandboxConfig {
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
	events.Warningf("InspectFailed", "Failed to inspect image %q: %s", r.image, message)
	return waitError("ImageInspectError", 0, fmt.Errorf("inspect image %q: %s", r.image, message))
}

func waitError(reason string, retryAfter time.Duration, err error) *nodekit.WaitError {
	return &nodekit.WaitError{Reason: reason, Err: err, RetryAfter: retryAfter, Quiet: true}
}
