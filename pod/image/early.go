package image

import (
	"context"
	"errors"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/slots"
)

type earlyState int

const (
	// earlyPending is until the image has been found absent.
	earlyPending earlyState = iota
	earlyPulling
	earlyEnded
)

// earlyPull is a pull that is begun before anything needs its image. It holds no image,
// and leaves the pull's events and back-off to the container, when its turn comes.
type earlyPull struct {
	request *request
	// isFirst means that the image is that of the pod's first container.
	isFirst bool
	// isTaken means that a container has had its turn. It is guarded by earlyPulls.mu.
	isTaken bool

	// unwanted ends when the pod has no more use for the pull.
	unwanted context.Context
	cancel   context.CancelFunc
	// needed ends when a container begins to wait for the pull.
	needed     context.Context
	markNeeded context.CancelFunc
	// ended is closed when the state goes from earlyPulling to earlyEnded.
	ended chan struct{}

	mu    sync.Mutex
	state earlyState
	// outcome is nil unless the pull has run to its end.
	outcome *pullOutcome
}

func newEarlyPull(r request, isFirst bool) *earlyPull {
	e := &earlyPull{request: &r, isFirst: isFirst, ended: make(chan struct{})}
	e.unwanted, e.cancel = context.WithCancel(context.Background())
	e.needed, e.markNeeded = context.WithCancel(context.Background())
	e.request.early = e
	return e
}

// pullEarly pulls the image if it is absent once the ticket has a slot. Under the policy
// Always too, it is the layers that are worth fetching early.
func (m *Manager) pullEarly(ctx context.Context, e *earlyPull, ticket *slots.Ticket) {
	defer ticket.Leave()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.unwanted, cancel)()
	select {
	case <-ticket.Granted():
	case <-ctx.Done():
		return
	}

	r := e.request
	defer m.usage.want(r.name.full)()
	if !m.needsDownload(ctx, r) || !e.begin() {
		return
	}
	outcome := m.timedPull(ctx, r)
	if ctx.Err() != nil || errors.Is(outcome.err, errGaveWay) {
		e.end(nil)
		return
	}
	if outcome.err != nil {
		logr.FromContextOrDiscard(ctx).V(2).Info("An early pull failed", "image", r.name.written, "err", outcome.err)
	}
	e.end(&outcome)
}

// begin reports false if the pull is no longer wanted.
func (e *earlyPull) begin() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.unwanted.Err() != nil {
		return false
	}
	e.state = earlyPulling
	return true
}

func (e *earlyPull) end(outcome *pullOutcome) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.state, e.outcome = earlyEnded, outcome
	close(e.ended)
}

// progress returns the state, and the outcome if there is one.
func (e *earlyPull) progress() (earlyState, *pullOutcome) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.state, e.outcome
}

// cancelIfPending reports whether the pull has not begun, and so never will.
func (e *earlyPull) cancelIfPending() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.state == earlyPending {
		e.cancel()
	}
	return e.state == earlyPending
}

// await waits for a pull that has begun, and cancels one that has not.
func (e *earlyPull) await(ctx context.Context) error {
	if e.cancelIfPending() {
		return nil
	}
	select {
	case <-e.ended:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// earlyPulls has the early pulls of each pod, by the image's name as it is written. The zero
// value is ready for use.
type earlyPulls struct {
	mu   sync.Mutex
	pods map[types.UID]map[string]*earlyPull
}

// addOnce records the pulls that list returns, unless the pod has been added before.
func (p *earlyPulls) addOnce(pod types.UID, list func() []*earlyPull) []*earlyPull {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pods[pod] != nil {
		return nil
	}
	if p.pods == nil {
		p.pods = map[types.UID]map[string]*earlyPull{}
	}
	pulls := list()
	p.pods[pod] = map[string]*earlyPull{}
	for _, early := range pulls {
		p.pods[pod][early.request.name.written] = early
	}
	return pulls
}

// forgo adds a pod that is to have no early pulls.
func (p *earlyPulls) forgo(pod types.UID) {
	p.addOnce(pod, func() []*earlyPull { return nil })
}

// take returns the early pull of a request's image to the first who asks, and else nil.
func (p *earlyPulls) take(r *request) *earlyPull {
	p.mu.Lock()
	defer p.mu.Unlock()
	early := p.pods[r.pod.UID][r.name.written]
	if early == nil || early.isTaken {
		return nil
	}
	early.isTaken = true
	return early
}

func (p *earlyPulls) cancelAllBut(pod types.UID, wanted map[string]bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for image, early := range p.pods[pod] {
		if !wanted[image] {
			early.cancel()
		}
	}
}

// remove returns once none of the pod's pulls runs.
func (p *earlyPulls) remove(ctx context.Context, pod types.UID) error {
	p.cancelAllBut(pod, nil)
	p.mu.Lock()
	pulls := p.pods[pod] // A pod's map does not change once it is filled.
	p.mu.Unlock()
	for _, early := range pulls {
		if err := early.await(ctx); err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.pods, pod)
	return nil
}
