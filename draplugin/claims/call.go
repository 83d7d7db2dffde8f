package claims

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
)

const callTimeout = 45 * time.Second

// operation is what differs between preparing and unpreparing.
type operation struct {
	method string
	// needed is asked under the lock, when no other call for the part is under way.
	needed func(*part) bool
	call   func(context.Context, drav1.DRAPluginClient, []*drav1.Claim) (map[types.UID]answer, error)
	result partState
}

// answer is what a driver says of one claim.
type answer struct {
	failure string
	devices []device
}

// callDrivers makes at most one call to each of the parts' drivers, side by side.
func (m *Manager) callDrivers(ctx context.Context, parts []*part, op operation) error {
	byDriver := map[string][]*part{}
	for _, p := range parts {
		byDriver[p.driver] = append(byDriver[p.driver], p)
	}
	errs := make([]error, len(byDriver))
	var running sync.WaitGroup
	for i, driver := range slices.Sorted(maps.Keys(byDriver)) {
		running.Go(func() { errs[i] = m.callDriver(ctx, driver, byDriver[driver], op) })
	}
	running.Wait()
	return errors.Join(errs...)
}

func (m *Manager) callDriver(ctx context.Context, driver string, parts []*part, op operation) error {
	if err := m.lockWhenIdle(ctx, parts); err != nil {
		return err
	}
	parts = slices.DeleteFunc(parts, func(p *part) bool { return !op.needed(p) })
	if len(parts) == 0 {
		m.mu.Unlock()
		return nil
	}
	client, err := m.drivers.Client(driver)
	if err != nil {
		m.mu.Unlock()
		return err
	}
	done := make(chan struct{})
	for _, p := range parts {
		p.state, p.call = uncertain, done
	}
	m.mu.Unlock()

	// The call outlasts a caller that gives up. A driver may go on with a cancelled
	// prepare, and the unprepare that follows could overtake it and leave the claim prepared.
	var failure error
	go func() {
		defer close(done)
		failure = m.call(context.WithoutCancel(ctx), client, parts, op)
	}()
	select {
	case <-done:
	case <-ctx.Done():
		return ctx.Err()
	}
	if failure != nil {
		return fmt.Errorf("DRA driver %s: %w", driver, failure)
	}
	return nil
}

// call asks one driver about its parts, and leaves them idle.
func (m *Manager) call(ctx context.Context, client drav1.DRAPluginClient, parts []*part, op operation) error {
	request := make([]*drav1.Claim, len(parts))
	for i, p := range parts {
		request[i] = &drav1.Claim{Namespace: p.claim.name.Namespace, Name: p.claim.name.Name, Uid: string(p.claim.uid)}
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var answers map[types.UID]answer
	driver := parts[0].driver
	shown := nodekit.Operation{Kind: nodekit.OperationDRA, Name: op.method, Subject: driver, Provider: driver}
	err := observe.Nested(ctx, shown, func(ctx context.Context) (err error) {
		answers, err = op.call(ctx, client, request)
		return err
	})

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range parts {
		p.call = nil
	}
	if err != nil {
		return err
	}
	return m.apply(parts, answers, op.result)
}

// lockWhenIdle takes the lock at a moment when none of the parts has a call under way.
func (m *Manager) lockWhenIdle(ctx context.Context, parts []*part) error {
	for {
		m.mu.Lock()
		i := slices.IndexFunc(parts, func(p *part) bool { return p.call != nil })
		if i < 0 {
			return nil
		}
		call := parts[i].call
		m.mu.Unlock()
		select {
		case <-call:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// apply records the answers that are good, and reports the rest. The caller holds the lock.
func (m *Manager) apply(parts []*part, answers map[types.UID]answer, result partState) error {
	var errs []error
	for uid := range answers {
		if !slices.ContainsFunc(parts, func(p *part) bool { return p.claim.uid == uid }) {
			// Nothing in such a reply can be trusted.
			return fmt.Errorf("it answered for claim UID %.64q, which it was not asked about", uid)
		}
	}
	for _, p := range parts {
		switch a, ok := answers[p.claim.uid]; {
		case !ok:
			errs = append(errs, fmt.Errorf("it gave no answer for ResourceClaim %s", p.claim.name.Name))
		case a.failure != "":
			errs = append(errs, fmt.Errorf("ResourceClaim %s: %s", p.claim.name.Name, a.failure))
		default:
			p.state, p.devices = result, a.devices
			m.revision++
		}
	}
	return errors.Join(errs...)
}
