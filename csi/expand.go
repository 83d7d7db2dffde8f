package csi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/event"
)

const expansionNotRequired = "volume.kubernetes.io/node-expansion-not-required"

// growth is what a claim asks of a node.
type growth int

const (
	noGrowth growth = iota
	// pendingGrowth waits for a node to expand the volume, and to say so in the claim.
	pendingGrowth
	// sharedGrowth has been reported by another node, and is yet to be done on this one.
	sharedGrowth
)

// growthOf judges a claim whose volume has this size on the node.
func growthOf(claim *v1.PersistentVolumeClaim, size resource.Quantity) growth {
	switch claim.Status.AllocatedResourceStatuses[v1.ResourceStorage] {
	case v1.PersistentVolumeClaimNodeResizePending, v1.PersistentVolumeClaimNodeResizeInProgress:
		return pendingGrowth
	case "":
		// An older resizer sets only this condition.
		if slices.ContainsFunc(claim.Status.Conditions, hasType(v1.PersistentVolumeClaimFileSystemResizePending)) {
			return pendingGrowth
		}
	default:
		return noGrowth
	}
	shared := slices.Contains(claim.Spec.AccessModes, v1.ReadWriteMany) && !metav1.HasAnnotation(claim.ObjectMeta, expansionNotRequired)
	if shared && claim.Status.Capacity.Storage().Cmp(size) > 0 {
		return sharedGrowth
	}
	return noGrowth
}

func hasType(kinds ...v1.PersistentVolumeClaimConditionType) func(v1.PersistentVolumeClaimCondition) bool {
	return func(c v1.PersistentVolumeClaimCondition) bool { return slices.Contains(kinds, c.Type) }
}

// expand has the driver grow the volume, if its claim has grown. A node may not watch
// claims, so it has to ask.
func (m *Manager) expand(ctx context.Context, v *volume, j job) error {
	s := j.source
	if !j.driver.offer().expands {
		return nil
	}
	claim, err := get(ctx, m.core.PersistentVolumeClaims(s.claim.Namespace).Get, s.claim.Name)
	if err != nil {
		return nil // Most claims never grow, so this is worth no event. The next period asks again.
	}
	if v.size.IsZero() {
		v.size = *claim.Status.Capacity.Storage()
	}
	asked := growthOf(claim, v.size)
	if asked == noGrowth {
		return nil
	}
	pv, err := get(ctx, m.core.PersistentVolumes().Get, s.name)
	if err == nil {
		pv, err = asCSI(ctx, "", nil, pv)
	}
	if err != nil {
		return fmt.Errorf("reading PersistentVolume %s to expand it: %w", s.name, err)
	}

	if asked == sharedGrowth {
		return m.callExpand(ctx, v, j, pv, *claim.Status.Capacity.Storage())
	}
	size := *pv.Spec.Capacity.Storage()
	if size.Cmp(*claim.Status.Capacity.Storage()) <= 0 {
		return nil // The resizer has yet to update the PersistentVolume.
	}
	if claim, err = m.patchClaim(ctx, claim, markInProgress); err != nil {
		return err
	}
	failure := m.callExpand(ctx, v, j, pv, size)
	if codeOf(failure) == codes.FailedPrecondition {
		// The driver expands only what is not in use, so the volume's next mount will do it.
		return failure
	}
	_, err = m.patchClaim(ctx, claim, func(status *v1.PersistentVolumeClaimStatus) { markResult(status, size, failure) })
	return errors.Join(failure, err)
}

func (m *Manager) callExpand(ctx context.Context, v *volume, j job, pv *v1.PersistentVolume, size resource.Quantity) error {
	secrets, err := m.readSecret(ctx, pv.Spec.CSI.NodeExpandSecretRef)
	if err != nil {
		return err
	}
	request := &csiapi.NodeExpandVolumeRequest{
		VolumeId:         v.handle,
		VolumePath:       m.paths.target(j.publication.location),
		CapacityRange:    &csiapi.CapacityRange{RequiredBytes: size.Value()},
		VolumeCapability: j.capability(),
		Secrets:          secrets,
	}
	if j.driver.offer().stages {
		request.StagingTargetPath = v.stagingPath
	}
	o := j.driver.call(ctx, expand, valuesOf(secrets), func(ctx context.Context) error {
		_, err := j.driver.client.NodeExpandVolume(ctx, request)
		return err
	})
	if o.err == nil {
		v.size = size
		event.Pod(m.opts.Recorder, j.source.pod).Normalf("FileSystemResizeSuccessful", "MountVolume.NodeExpandVolume succeeded for volume %q %s", pv.Name, m.nodeName)
	}
	return o.err
}

func markInProgress(status *v1.PersistentVolumeClaimStatus) {
	setResizeStatus(status, v1.PersistentVolumeClaimNodeResizeInProgress)
}

// setResizeStatus leaves alone a claim whose resizer does not use the field.
func setResizeStatus(status *v1.PersistentVolumeClaimStatus, to v1.ClaimResourceStatus) {
	if status.AllocatedResourceStatuses[v1.ResourceStorage] != "" {
		status.AllocatedResourceStatuses[v1.ResourceStorage] = to
	}
}

// markResult records an expansion's success, or a failure that the driver is sure of.
func markResult(status *v1.PersistentVolumeClaimStatus, size resource.Quantity, failure error) {
	if failure == nil {
		status.Capacity = v1.ResourceList{v1.ResourceStorage: size}
		delete(status.AllocatedResourceStatuses, v1.ResourceStorage)
		status.Conditions = slices.DeleteFunc(status.Conditions, hasType(
			v1.PersistentVolumeClaimResizing, v1.PersistentVolumeClaimFileSystemResizePending,
			v1.PersistentVolumeClaimControllerResizeError, v1.PersistentVolumeClaimNodeResizeError))
		return
	}
	code := codeOf(failure)
	if !isFinal(code) {
		return
	}
	if code == codes.InvalidArgument || code == codes.OutOfRange || code == codes.NotFound {
		setResizeStatus(status, v1.PersistentVolumeClaimNodeResizeInfeasible)
	}
	i := slices.IndexFunc(status.Conditions, hasType(v1.PersistentVolumeClaimNodeResizeError))
	if i < 0 {
		i = len(status.Conditions)
		status.Conditions = append(status.Conditions, v1.PersistentVolumeClaimCondition{
			Type: v1.PersistentVolumeClaimNodeResizeError, Status: v1.ConditionTrue, LastTransitionTime: metav1.Now(),
		})
	}
	status.Conditions[i].Message = failure.Error()
}

// patchClaim edits a claim's status, unless the claim has changed since it was read.
func (m *Manager) patchClaim(ctx context.Context, claim *v1.PersistentVolumeClaim, edit func(*v1.PersistentVolumeClaimStatus)) (*v1.PersistentVolumeClaim, error) {
	from := v1.PersistentVolumeClaim{Status: claim.Status}
	to := from.DeepCopy()
	to.ResourceVersion = claim.ResourceVersion
	edit(&to.Status)
	fromJSON, fromErr := json.Marshal(from)
	toJSON, toErr := json.Marshal(to)
	patch, err := jsonpatch.CreateMergePatch(fromJSON, toJSON)
	if err := errors.Join(fromErr, toErr, err); err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	patched, err := m.core.PersistentVolumeClaims(claim.Namespace).Patch(ctx, claim.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	if err != nil {
		return nil, fmt.Errorf("updating the status of PersistentVolumeClaim %s/%s: %w", claim.Namespace, claim.Name, err)
	}
	return patched, nil
}
