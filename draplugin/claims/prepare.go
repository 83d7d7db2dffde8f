package claims

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/draplugin/internal/calls"
)

// RestorePod notes that the pod's claims may be in use, and what health its status shows.
func (m *Manager) RestorePod(_ context.Context, args nodekit.RestoreArgs) {
	if !usesClaims(args.Pod) {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	p, uid := m.pod(args.Pod.UID), args.Pod.UID
	p.restored = true
	started := slices.ContainsFunc(args.Pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodReadyToStartContainers && c.Status == v1.ConditionTrue
	})
	if len(p.claims) == 0 && m.get != nil && (m.recordsLost || started) {
		p.unrecorded = args.Pod
	}
	p.health.inherit(&args.Pod.Status, func() { m.opts.Wake(uid) })
}

// PreparePod returns once every driver has prepared its part of the pod's claims.
func (m *Manager) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	if !usesClaims(args.Pod) {
		return nil
	}
	if err := m.prepare(ctx, args.Pod); err != nil {
		return &nodekit.WaitError{
			Reason: "FailedPrepareDynamicResources",
			Err:    fmt.Errorf("Failed to prepare dynamic resources: %w", err), //nolint:staticcheck // The kubelet's event begins so.
		}
	}
	return nil
}

func (m *Manager) prepare(ctx context.Context, pod *v1.Pod) error {
	refs, err := podReferences(pod)
	if err != nil {
		return err
	}
	if done, err := m.adopt(ctx, pod.UID, refs); done || err != nil {
		return errors.Join(err, m.save(ctx))
	}
	if m.get == nil {
		return errors.New("this node has no API server")
	}
	wanted := make([]*resourcev1.ResourceClaim, len(refs))
	for i, ref := range refs {
		object, err := m.get(ctx, pod.Namespace, ref.claim)
		if err != nil {
			return fmt.Errorf("reading ResourceClaim %s: %w", ref.claim, err)
		}
		if err := ref.check(pod, object); err != nil {
			return err
		}
		wanted[i] = object
	}
	parts, err := m.enlist(pod.UID, wanted)
	if err != nil {
		return err
	}
	// From here on, a crash leaves a record by which the claims will be unprepared.
	if err := m.save(ctx); err != nil {
		return err
	}
	err = m.callDrivers(ctx, parts, operation{
		method: "NodePrepareResources",
		needed: func(p *part) bool { return p.state != prepared },
		call:   callPrepare,
		result: prepared,
	})
	return errors.Join(err, m.save(ctx))
}

// adopt reports whether the pod's claims are all prepared already. A record does
// not show that, since the node may have rebooted, but a running sandbox does.
func (m *Manager) adopt(ctx context.Context, uid types.UID, refs []podReference) (bool, error) {
	m.mu.Lock()
	p := m.pod(uid)
	restored, recorded, certain := p.restored, true, true
	var parts []*part
	for _, ref := range refs {
		if c := p.claim(ref.claim); c != nil {
			parts = append(parts, c.parts...)
		} else {
			recorded = false
		}
	}
	for _, part := range parts {
		certain = certain && part.state == prepared
	}
	m.mu.Unlock()

	switch {
	case !recorded:
		return false, nil
	case certain:
		return true, nil
	case !restored || m.opts.Runtime == nil:
		return false, nil
	}
	state, err := m.opts.Runtime.ObservePod(ctx, uid)
	if err != nil || state.ReadySandbox() == nil {
		return false, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	// A record that was lost and is being rebuilt has no devices to adopt.
	if slices.ContainsFunc(parts, func(p *part) bool { return p.state != prepared && p.devices == nil }) {
		return false, nil
	}
	for _, part := range parts {
		part.state = prepared
	}
	return true, nil
}

func newClaim(object *resourcev1.ResourceClaim) *claim {
	c := &claim{name: types.NamespacedName{Namespace: object.Namespace, Name: object.Name}, uid: object.UID, users: map[types.UID]bool{}}
	for _, result := range object.Status.Allocation.Devices.Results {
		c.allocation = append(c.allocation, allocated{result.Request, result.Driver, result.Pool, result.Device, calls.Left(result.SkipNodeOperations)})
	}
	needs := callsByDriver(c.allocation)
	for _, driver := range slices.Sorted(maps.Keys(needs)) {
		if need := needs[driver]; need != calls.None {
			c.parts = append(c.parts, &part{claim: c, driver: driver, state: unprepared, skipsUnprepare: need == calls.PrepareOnly})
		}
	}
	return c
}

// enlist makes the pod a user of all the claims or of none, and returns their parts.
func (m *Manager) enlist(uid types.UID, objects []*resourcev1.ResourceClaim) ([]*part, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pod(uid)
	p.awaitedDriver, p.awaitedClaim = "", nil
	var wanted []*claim
	for _, object := range objects {
		c := newClaim(object)
		wanted = append(wanted, c)
		known := m.claims[c.name]
		if known != nil && !known.is(c, object.Status.ReservedFor) {
			p.awaitedClaim = known
			return nil, fmt.Errorf("ResourceClaim %s was made or allocated anew, and the earlier one (UID %s) is not yet unprepared", c.name.Name, known.uid)
		}
		for _, part := range c.parts {
			if known.isPreparedBy(part.driver) {
				continue
			}
			if _, err := m.drivers.Client(part.driver); err != nil {
				p.awaitedDriver = part.driver
				return nil, err
			}
		}
	}
	lost := p.unrecorded != nil
	p.unrecorded = nil
	var parts []*part
	for _, c := range wanted {
		if known := m.claims[c.name]; known != nil {
			m.learnAllocation(known, c)
			c = known
		} else if lost {
			c.doubt()
		}
		m.join(uid, c)
		if len(c.parts) > 0 && !slices.Contains(parts, c.parts[0]) { // A pod may name a claim twice.
			parts = append(parts, c.parts...)
		}
	}
	return parts, nil
}

// isPreparedBy is false for a nil claim.
func (c *claim) isPreparedBy(driver string) bool {
	return c != nil && slices.ContainsFunc(c.parts, func(p *part) bool { return p.driver == driver && p.state == prepared })
}

// is reports whether a claim that was just read is the known one. When a pod is
// deleted by force, its claim can be made or allocated anew before the pod has stopped.
func (c *claim) is(read *claim, reservedFor []resourcev1.ResourceClaimConsumerReference) bool {
	sameDriver := func(a, b *part) bool { return a.driver == b.driver }
	switch {
	case c.uid != read.uid || !slices.EqualFunc(c.partsCalledUnder(read.allocation), read.parts, sameDriver):
		return false
	case c.allocation != nil:
		return slices.Equal(c.allocation, read.allocation)
	}
	// The state file has no allocation, but one lasts while a user, or a group of them, has it reserved.
	return slices.ContainsFunc(reservedFor, func(r resourcev1.ResourceClaimConsumerReference) bool {
		return c.users[r.UID] || r.APIGroup != ""
	})
}

func callPrepare(ctx context.Context, client drav1.DRAPluginClient, claims []*drav1.Claim) (map[types.UID]answer, error) {
	reply, err := client.NodePrepareResources(ctx, &drav1.NodePrepareResourcesRequest{Claims: claims})
	if err != nil {
		return nil, fmt.Errorf("NodePrepareResources: %w", err)
	}
	answers := map[types.UID]answer{}
	for uid, result := range reply.GetClaims() {
		a := answer{failure: result.GetError(), devices: []device{}}
		for _, d := range result.GetDevices() {
			a.devices = append(a.devices, device{
				PoolName: d.GetPoolName(), DeviceName: d.GetDeviceName(), ShareID: d.ShareId,
				RequestNames: d.GetRequestNames(), CDIDeviceIDs: d.GetCdiDeviceIds(),
			})
		}
		answers[types.UID(uid)] = a
	}
	return answers, nil
}
