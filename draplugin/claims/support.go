package claims

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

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
	if m.get == nil && usesClaims(args.Pod) {
		return refuse("spec.resourceClaims: this node has no API server")
	}
	return nil
}

// ProposePod implements [nodekit.Proposer]. No other pod has a bearing on the answer.
func (m *Manager) ProposePod(ctx context.Context, args nodekit.ProposeArgs) error {
	return m.AdmitPod(ctx, nodekit.AdmitArgs{Pod: args.Pod})
}

// Check returns what would keep a pod's claims from ever reaching its containers
// here: a refusal by [Manager.AdmitPod], or a runtime without CDI for devices that are
// on record. It calls no driver and changes nothing, so it can vet the pods of another
// agent before a switch.
func (m *Manager) Check(ctx context.Context, pod *v1.Pod) error {
	if err := m.AdmitPod(ctx, nodekit.AdmitArgs{Pod: pod}); err != nil {
		return err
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
