package claims

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
)

// ReleasePod takes the pod off its claims, and unprepares those that have no other user.
func (m *Manager) ReleasePod(ctx context.Context, args nodekit.EndArgs) error {
	if err := m.recoverClaims(ctx, args.UID); err != nil {
		return unprepareError(err)
	}
	m.mu.Lock()
	p := m.pods[args.UID]
	holds := p != nil && len(p.claims) > 0
	m.mu.Unlock()
	if !holds {
		return nil
	}
	if err := m.checkNoUnrecordedUser(args.UID); err != nil {
		return unprepareError(err)
	}

	// A pod that joins meanwhile waits for the call and prepares the claim again. If
	// it has also left by then, there is another round.
	var err error
	for parts := m.leaveSettled(args.UID); len(parts) > 0 && err == nil; parts = m.leaveSettled(args.UID) {
		err = m.callDrivers(ctx, parts, operation{
			method: "NodeUnprepareResources",
			needed: func(p *part) bool { return len(p.claim.users) == 1 && p.needsUnprepare() },
			call:   callUnprepare,
			result: unprepared,
		})
	}
	m.wake(func(p *pod) bool { return p.awaitedClaim != nil && len(p.awaitedClaim.users) == 0 })
	if err := m.save(ctx); err != nil {
		// A full disk must not keep the pods that fill it. A stale record only repeats a call.
		logr.FromContextOrDiscard(ctx).Error(err, "Could not record that a pod has left its claims")
	}
	if err != nil {
		return unprepareError(err)
	}
	return nil
}

// checkNoUnrecordedUser returns an error while a running pod whose record was lost may
// be using one of this pod's claims.
func (m *Manager) checkNoUnrecordedUser(uid types.UID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, other := range m.pods {
		if other.unrecorded == nil {
			continue
		}
		refs, _ := podReferences(other.unrecorded)
		for _, ref := range refs {
			if c := m.pods[uid].claim(ref.claim); c != nil && c.name.Namespace == other.unrecorded.Namespace {
				return fmt.Errorf("waiting to learn whether pod %s still uses ResourceClaim %s", other.unrecorded.Name, ref.claim)
			}
		}
	}
	return nil
}

func unprepareError(err error) error {
	return &nodekit.WaitError{Reason: "FailedUnprepareDynamicResources", Err: fmt.Errorf("unpreparing dynamic resources: %w", err)}
}

// recoverClaims asks the API server what a pod holds that ends before its lost record
// was rebuilt. Its last user on the node unprepares a claim.
func (m *Manager) recoverClaims(ctx context.Context, uid types.UID) error {
	m.mu.Lock()
	p := cmp.Or(m.pods[uid], &pod{})
	spec := p.unrecorded
	m.mu.Unlock()
	if spec == nil {
		return nil
	}
	refs, _ := podReferences(spec) // If they can't be resolved, they were never prepared.
	var held []*claim
	for _, ref := range refs {
		object, err := m.get(ctx, spec.Namespace, ref.claim)
		switch {
		case apierrors.IsUnexpectedServerError(err): // It is a proxy's answer, whatever its code.
			return fmt.Errorf("reading ResourceClaim %s: %w", ref.claim, err)
		case apierrors.IsNotFound(err), apierrors.IsForbidden(err): // The node's right to it ends with the pod.
		case err != nil:
			return fmt.Errorf("reading ResourceClaim %s: %w", ref.claim, err)
		case ref.check(spec, object) == nil:
			held = append(held, newClaim(object))
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	p.unrecorded = nil
	for _, c := range held {
		if m.claims[c.name] == nil {
			c.doubt()
			m.join(uid, c)
		}
	}
	return nil
}

// doubt says that an earlier agent may have prepared the claim.
func (c *claim) doubt() {
	for _, part := range c.parts {
		part.state = uncertain
	}
}

// leaveSettled takes the pod off the claims that have other users or need no further
// call, and returns the parts of the rest.
func (m *Manager) leaveSettled(uid types.UID) []*part {
	m.mu.Lock()
	defer m.mu.Unlock()
	// A claim outlives a call under way, or the next pod's call could overlap that one.
	unsettled := func(p *part) bool { return p.needsUnprepare() || p.call != nil }
	var parts []*part
	for _, c := range slices.Clone(m.pod(uid).claims) {
		if len(c.users) == 1 && slices.ContainsFunc(c.parts, unsettled) {
			parts = append(parts, c.parts...)
		} else {
			m.leave(uid, c)
		}
	}
	return parts
}

func callUnprepare(ctx context.Context, client drav1.DRAPluginClient, claims []*drav1.Claim) (map[types.UID]answer, error) {
	reply, err := client.NodeUnprepareResources(ctx, &drav1.NodeUnprepareResourcesRequest{Claims: claims})
	if err != nil {
		return nil, fmt.Errorf("NodeUnprepareResources: %w", err)
	}
	answers := map[types.UID]answer{}
	for uid, result := range reply.GetClaims() {
		answers[types.UID(uid)] = answer{failure: result.GetError()}
	}
	return answers, nil
}
