package claims

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/nodekit/nodekit"
)

// AdmitPod refuses a pod that uses claims in a way that is not supported.
func (m *Manager) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	refuse := func(format string, args ...any) error {
		return &nodekit.RefusalError{Reason: "UnsupportedResourceClaim", Message: fmt.Sprintf(format, args...)}
	}
	for i, c := range args.Pod.Spec.ResourceClaims {
		if c.ResourceClaimName == nil && c.ResourceClaimTemplateName == nil {
			return refuse("spec.resourceClaims[%d] has neither resourceClaimName nor resourceClaimTemplateName, and this node knows no other source", i)
		}
	}
	switch {
	case len(args.Pod.Status.NodeAllocatableResourceClaimStatuses) > 0:
		return refuse("status.nodeAllocatableResourceClaimStatuses: this node can't give CPU or memory through a claim")
	case m.get == nil && usesClaims(args.Pod):
		return refuse("spec.resourceClaims: this node has no API server")
	}
	return nil
}

// ProposePod implements [nodekit.Proposer]. No other pod has a bearing on the answer.
func (m *Manager) ProposePod(ctx context.Context, args nodekit.ProposeArgs) error {
	return m.AdmitPod(ctx, nodekit.AdmitArgs{Pod: args.Pod})
}

// Check returns what would keep a pod's claims from ever reaching its containers
// here: a feature that is not supported, or a runtime without CDI for devices that are
// on record. It reads the claims, calls no driver and changes nothing, so it can vet
// the pods of another agent before a switch.
func (m *Manager) Check(ctx context.Context, pod *v1.Pod) error {
	if err := m.AdmitPod(ctx, nodekit.AdmitArgs{Pod: pod}); err != nil {
		return err
	}
	refs, _ := podReferences(pod) // A claim that is not yet made has no features.
	for _, ref := range refs {
		object, err := m.get(ctx, pod.Namespace, ref.claim)
		switch {
		case apierrors.IsNotFound(err):
		case err != nil:
			return fmt.Errorf("reading ResourceClaim %s: %w", ref.claim, err)
		case object.Status.Allocation != nil:
			if err := checkSupport(object); err != nil {
				return err
			}
		}
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		m.mu.Lock()
		grants := m.pods[pod.UID].grants(containerReferences(pod, &c))
		m.mu.Unlock()
		if err := m.checkCDI(ctx, cdiNames(grants)); err != nil {
			return err
		}
	}
	return nil
}

// checkSupport returns the feature of an allocated claim that is not supported, if any.
func checkSupport(claim *resourcev1.ResourceClaim) error {
	for i, result := range claim.Status.Allocation.Devices.Results {
		if slices.ContainsFunc(result.SkipNodeOperations, isKnownOperation) {
			return fmt.Errorf("ResourceClaim %s: status.allocation.devices.results[%d].skipNodeOperations is not supported on this node", claim.Name, i)
		}
	}
	return nil
}

// isKnownOperation exists because the API has nodes ignore the values that are added later.
func isKnownOperation(op resourcev1.SkipNodeOperation) bool {
	return op == resourcev1.SkipNodeOperationAll ||
		op == resourcev1.SkipNodeOperationNodePrepareResources ||
		op == resourcev1.SkipNodeOperationNodeUnprepareResources
}
