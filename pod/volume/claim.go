package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/nodeauth"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/podspec"
)

const (
	claimTimeout = 30 * time.Second
	// protectionFinalizer keeps a deleted claim for the pods that use it.
	protectionFinalizer = "kubernetes.io/pvc-protection"
	// gidAnnotation asks for a supplemental group in every pod that uses a volume.
	gidAnnotation = "pv.beta.kubernetes.io/gid"
)

var (
	errBlockAsMount       = errors.New("it has volumeMode Block, but is specified in volumeMounts")
	errFileSystemAsDevice = errors.New("it has volumeMode Filesystem, but is specified in volumeDevices")
)

func isClaim(source *v1.Volume) bool {
	return source.PersistentVolumeClaim != nil || source.Ephemeral != nil
}

// resolveClaim returns what a volume's claim is bound to, or nil if it is not a claim.
func (m *Manager) resolveClaim(ctx context.Context, spec Spec) (bound *v1.PersistentVolume, err error) {
	if !isClaim(spec.Volume) || m.opts.Client == nil {
		return nil, nil
	}
	err = observe.Nested(ctx, operation("ResolveClaim", spec.Volume.Name, ""), func(ctx context.Context) error {
		bound, err = m.readBound(ctx, spec)
		return err
	})
	return bound, err
}

func (m *Manager) readBound(ctx context.Context, spec Spec) (*v1.PersistentVolume, error) {
	ctx, cancel := context.WithTimeout(ctx, claimTimeout)
	defer cancel()
	claim, err := m.boundClaim(ctx, spec)
	if err != nil {
		return nil, err
	}
	bound, err := nodeauth.Retry(ctx, apierrors.IsForbidden, func() (*v1.PersistentVolume, error) {
		return m.opts.Client.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	})
	if err != nil {
		return nil, err
	}
	if err := m.checkBound(bound, claim); err != nil {
		return nil, fmt.Errorf("PersistentVolume %q: %w", bound.Name, err)
	}
	return bound, nil
}

func (m *Manager) boundClaim(ctx context.Context, spec Spec) (*v1.PersistentVolumeClaim, error) {
	name := ephemeral.VolumeClaimName(spec.Pod, spec.Volume)
	if source := spec.Volume.PersistentVolumeClaim; source != nil {
		name = source.ClaimName
	}
	claim, err := nodeauth.Retry(ctx, apierrors.IsForbidden, func() (*v1.PersistentVolumeClaim, error) {
		return m.opts.Client.PersistentVolumeClaims(spec.Pod.Namespace).Get(ctx, name, metav1.GetOptions{})
	})
	switch {
	case err != nil:
		return nil, err
	case claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, protectionFinalizer):
		return nil, fmt.Errorf("PersistentVolumeClaim %q is being deleted", name)
	case claim.Status.Phase != v1.ClaimBound || claim.Spec.VolumeName == "":
		return nil, fmt.Errorf("PersistentVolumeClaim %q is not bound", name)
	case spec.Volume.Ephemeral != nil:
		return claim, ephemeral.VolumeIsForPod(spec.Pod, claim)
	default:
		return claim, nil
	}
}

func (m *Manager) checkBound(bound *v1.PersistentVolume, claim *v1.PersistentVolumeClaim) error {
	if ref := bound.Spec.ClaimRef; ref == nil || ref.UID != claim.UID {
		return fmt.Errorf("spec.claimRef is not claim %q", claim.Name)
	}
	affinity := bound.Spec.NodeAffinity
	if affinity == nil || affinity.Required == nil {
		return nil
	}
	node := m.opts.Node()
	matches, err := corev1helpers.MatchNodeSelectorTerms(node, affinity.Required)
	if err == nil && !matches {
		err = fmt.Errorf("spec.nodeAffinity does not match node %q", node.Name)
	}
	return err
}

// checkMode returns an error if a container takes a file system for a device, or the reverse.
func checkMode(spec Spec) error {
	name := spec.Volume.Name
	for c := range podspec.All(spec.Pod) {
		if spec.isBlock() && slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == name }) {
			return errBlockAsMount
		}
		if !spec.isBlock() && slices.ContainsFunc(c.VolumeDevices, func(d v1.VolumeDevice) bool { return d.Name == name }) {
			return errFileSystemAsDevice
		}
	}
	return nil
}

// groupOf returns the group that a PersistentVolume, which may be nil, gives its pods.
func groupOf(bound *v1.PersistentVolume) (gid int64, ok bool) {
	if bound == nil {
		return 0, false
	}
	gid, err := strconv.ParseInt(bound.Annotations[gidAnnotation], 10, 32)
	return gid, err == nil && gid >= 0
}

// ConfigureSandbox adds the groups that the pod's PersistentVolumes ask for.
func (m *Manager) ConfigureSandbox(_ context.Context, args nodekit.SandboxArgs) error {
	if p := m.lookUp(args.Pod.UID); p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		args.Options.SupplementalGroups = append(args.Options.SupplementalGroups, slices.Sorted(slices.Values(p.groups))...)
	}
	return nil
}
