package volume

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/nodeauth"
	"github.com/nodekit/nodekit/internal/poddir"
)

const (
	claimTimeout = 30 * time.Second
	// protectionFinalizer keeps a deleted claim for the pods that use it.
	protectionFinalizer = "kubernetes.io/pvc-protection"
	// gidAnnotation asks for a supplemental group in every pod that uses a volume.
	gidAnnotation = "pv.beta.kubernetes.io/gid"
)

func isClaim(source *v1.Volume) bool {
	return source.PersistentVolumeClaim != nil || source.Ephemeral != nil
}

// resolveClaim returns what a volume's claim is bound to, or nil if it is not a claim.
func (m *Manager) resolveClaim(ctx context.Context, spec Spec) (*v1.PersistentVolume, error) {
	if !isClaim(spec.Volume) || m.opts.Client == nil {
		return nil, nil
	}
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
	if err := m.checkBound(bound, claim, spec.Pod); err != nil {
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

func (m *Manager) checkBound(bound *v1.PersistentVolume, claim *v1.PersistentVolumeClaim, pod *v1.Pod) error {
	if ref := bound.Spec.ClaimRef; ref == nil || ref.UID != claim.UID {
		return fmt.Errorf("spec.claimRef is not claim %q", claim.Name)
	}
	if ptr.Deref(bound.Spec.VolumeMode, v1.PersistentVolumeFilesystem) != v1.PersistentVolumeFilesystem {
		return unsupported("spec.volumeMode " + string(*bound.Spec.VolumeMode))
	}
	if gid, err := strconv.Atoi(bound.Annotations[gidAnnotation]); err == nil && !hasGroup(pod, gid) {
		return fmt.Errorf("%w: add %d to the pod's supplementalGroups", unsupported("the annotation "+gidAnnotation), gid)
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

func hasGroup(pod *v1.Pod, gid int) bool {
	security := pod.Spec.SecurityContext
	return security != nil && (fsGroup(pod) == gid || slices.Contains(security.SupplementalGroups, int64(gid)))
}

// setUpLocal binds a local volume's directory into the pod's.
func (m *Manager) setUpLocal(ctx context.Context, dir podDir, spec Spec) (Source, error) {
	options := spec.PersistentVolume.Spec.MountOptions
	source := Source{Path: dir.volume(localPlugin, spec), SELinuxRelabel: !hasReadOnlyOption(options)}
	// A pod may name one claim in two volumes, and pods may share one.
	defer m.locals.lock(spec.dirName())()
	mounted, err := isMountPoint(source.Path)
	if err == nil && !mounted {
		err = m.bindLocal(ctx, source.Path, spec)
	}
	if err != nil {
		return Source{}, err
	}
	// An adopted mount needs this too: its maker may have died between the two steps.
	// A read-only claim is not bound read-only, since another volume may share the mount.
	return source, applyMountOptions(source.Path, options)
}

func (m *Manager) bindLocal(ctx context.Context, target string, spec Spec) error {
	path := spec.PersistentVolume.Spec.Local.Path
	if hasBackstep(path) {
		return fmt.Errorf("local.path %q must not contain '..'", path)
	}
	info, err := os.Stat(path)
	if err != nil {
		return fmt.Errorf("local.path: %w", err)
	}
	if !info.IsDir() {
		return fmt.Errorf("local.path %q is not a directory, and block devices are not supported on this node", path)
	}
	// The mount comes last, because it is taken to mean that the group was applied.
	if fsGroup(spec.Pod) != noID && !spec.readOnly() && !m.localInUse(spec) {
		if err := applyFSGroup(ctx, path, spec.Pod); err != nil {
			return err
		}
	}
	if err := makeDirs(target); err != nil {
		return err
	}
	return bind(path, target)
}

// localInUse reports whether some pod has the volume, and so relies on its group.
func (m *Manager) localInUse(spec Spec) bool {
	pods, _ := descendants(poddir.Parent(m.opts.RootDir), 1)
	return slices.ContainsFunc(pods, func(dir string) bool {
		mounted, _ := isMountPoint(podDir(dir).volume(localPlugin, spec))
		return mounted
	})
}
