package image

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/slots"
)

// maxEarlyTries bounds what is downloaded in vain for a pod that never needs its image.
const maxEarlyTries = 3

type earlyState int

const (
	// earlyPending is until the image has been found absent.
	earlyPending earlyState = iota
	earlyPulling
	earlyEnded
	// earlyOvertaken means that the container came first, and pulls for itself.
	earlyOvertaken
)

// earlyPull is a pull that is begun before anything needs its image. It holds no image,
// and leaves the pull's events and back-off to the container, when its turn comes.
type earlyPull struct {
	request *request
	// isFirst means that the image is that of the pod's first container.
	isFirst bool
	// isTaken means that a container has had its turn. It is guarded by earlyPulls.mu.
	isTaken bool

	// whileWanted ends when the pod has no more use for the pull.
	whileWanted context.Context
	cancel      context.CancelFunc
	// untilNeeded ends when a container begins to wait for the pull.
	untilNeeded context.Context
	markNeeded  context.CancelFunc
	// ended is closed when the state goes from earlyPulling to earlyEnded.
	ended chan struct{}

	mu      sync.Mutex
	state   earlyState
	begunAt time.Time
	// turn is closed while the limits do not hold the pull back.
	turn chan struct{}
	// outcome is nil unless the pull has run to its end.
	outcome *pullOutcome
}

func newEarlyPull(r request, isFirst bool) *earlyPull {
	e := &earlyPull{request: &r, isFirst: isFirst, ended: make(chan struct{}), turn: make(chan struct{})}
	e.whileWanted, e.cancel = context.WithCancel(context.Background())
	e.untilNeeded, e.markNeeded = context.WithCancel(context.Background())
	e.request.early = e
	return e
}

// pullEarly pulls the image if it is absent once the ticket has a slot. Under the policy
// Always too, it is the layers that are worth fetching early.
func (m *Manager) pullEarly(ctx context.Context, e *earlyPull, ticket *slots.Ticket) {
	defer ticket.Leave()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.whileWanted, cancel)()
	select {
	case <-ticket.Granted():
	case <-ctx.Done():
		return
	}

	r := e.request
	defer m.usage.want(r.name.full)()
	if !m.needsDownload(ctx, r) {
		return
	}
	if !e.begin() {
		<-ctx.Done() // The slot stays taken while the container pulls, so later images come later.
		return
	}
	e.end(m.pullGivingWay(ctx, r))
}

// pullGivingWay returns nil unless a try has run to its end. Each try is a pull of its own
// for the records, since the runtime may still finish one that was cancelled.
func (m *Manager) pullGivingWay(ctx context.Context, r *request) *pullOutcome {
	for try := 1; ; try++ {
		outcome := m.timedPull(ctx, r)
		if ctx.Err() != nil {
			return nil
		}
		if outcome.err != nil {
			logr.FromContextOrDiscard(ctx).V(2).Info("An early pull failed", "image", r.name.written, "err", outcome.err)
		}
		if !errors.Is(outcome.err, errGaveWay) {
			return &outcome
		}
		if try == maxEarlyTries || !m.needsDownload(ctx, r) {
			return nil
		}
		r.early.setHasTurn(false)
	}
}

// begin reports false if the pull has been overtaken.
func (e *earlyPull) begin() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.state == earlyOvertaken {
		return false
	}
	e.state, e.begunAt = earlyPulling, time.Now()
	return true
}

func (e *earlyPull) end(outcome *pullOutcome) {
	e.setHasTurn(true) // It may have failed before it asked for one.
	e.mu.Lock()
	defer e.mu.Unlock()
	e.state, e.outcome = earlyEnded, outcome
	close(e.ended)
}

func (e *earlyPull) setHasTurn(hasTurn bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch hadTurn := background.IsClosed(e.turn); {
	case hasTurn && !hadTurn:
		close(e.turn)
	case hadTurn && !hasTurn:
		e.turn = make(chan struct{})
	}
}

// outcomeWith returns the outcome to report for an image that is present, or nil if that
// is not this pull's doing. The runtime shows the image a moment before the pull has ended.
func (e *earlyPull) outcomeWith(image *runtimeapi.Image) *pullOutcome {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.state == earlyPulling:
		took := time.Since(e.begunAt)
		return &pullOutcome{image: image, took: took, waited: took}
	case e.outcome != nil && e.outcome.err == nil:
		return e.outcome
	default:
		return nil
	}
}

// progress returns the state, and the outcome if there is one.
func (e *earlyPull) progress() (earlyState, *pullOutcome) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.state, e.outcome
}

// overtake reports whether the pull has not begun, and so never will.
func (e *earlyPull) overtake() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.state == earlyPending {
		e.state = earlyOvertaken
	}
	return e.state == earlyOvertaken
}

// awaitOrOvertake waits for a pull that has begun, and overtakes one that has not.
func (e *earlyPull) awaitOrOvertake(ctx context.Context) error {
	if e.overtake() {
		return nil
	}
	e.mu.Lock()
	turn := e.turn
	e.mu.Unlock()
	observeTurn(ctx, turn)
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
		if err := early.awaitOrOvertake(ctx); err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.pods, pod)
	return nil
}
