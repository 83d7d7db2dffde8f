package image

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/slots"
)

// overlapTime is how close together two pulls of a tag must end for the runtime
// to confuse them.
const overlapTime = time.Second

// A pull of a higher priority goes first.
const (
	earlyPriority = iota
	neededPriority
	criticalPriority
)

// priority is that of a request's pull once a container waits for it.
func (r *request) priority() int {
	if r.pod != nil && nodekit.IsCritical(r.pod) {
		return criticalPriority
	}
	return neededPriority
}

var errGaveWay = errors.New("the early pull gave way to one that is needed now")

// puller makes the calls to pull images, shared and within limits.
type puller struct {
	images runtimeapi.ImageServiceClient
	slots  *slots.Queue
	rate   *rate.Limiter

	mu sync.Mutex
	// pulls has those that can be joined, by the image's full name, oldest first.
	pulls map[string][]*sharedPull
	// clock counts the beginnings and ends of pulls, to put them in order.
	clock uint64
}

// pullKey is what pulls must have in common to be shared. It has the credential
// so that no pod gets an image on the strength of another's, and the namespace
// because a runtime may have a signature policy for each.
type pullKey struct {
	image, runtimeHandler, namespace string
	credential                       credential
}

// sharedPull is a pull that is under way or waits its turn.
type sharedPull struct {
	fullName string
	key      pullKey
	cancel   context.CancelFunc
	ticket   *slots.Ticket

	// These are guarded by puller.mu until done is closed.
	waiters int
	// isNeeded means that a container has waited for the pull. Until then it may be made
	// to give way, which gaveWay records.
	isNeeded, gaveWay bool
	// begunAt and endedAt are readings of puller.clock, from just before and just
	// after the call to the runtime. They are zero until then.
	begunAt, endedAt uint64

	// turn is closed when the limits no longer hold the pull back.
	turn chan struct{}
	// done is closed once the outcome is set.
	done   chan struct{}
	pulled pulled
	err    error
}

type pulled struct {
	ref  string
	took time.Duration
}

func newPuller(images runtimeapi.ImageServiceClient, options Options) *puller {
	p := &puller{
		images: images,
		slots:  slots.NewQueue(cmp.Or(options.MaxParallelPulls, math.MaxInt)),
		rate:   rate.NewLimiter(rate.Inf, 0),
		pulls:  map[string][]*sharedPull{},
	}
	if options.PullQPS > 0 {
		p.rate = rate.NewLimiter(rate.Limit(options.PullQPS), max(options.PullBurst, 1))
	}
	return p
}

// pull pulls with one credential. For the policy Always, the tag is resolved after
// this call began.
func (p *puller) pull(ctx context.Context, r *request, c credential) (pulled, error) {
	var outdated []*sharedPull
	if r.policy == v1.PullAlways && !r.name.isDigest() {
		outdated = p.underWay(r.name.full)
	}
	for {
		shared := p.join(ctx, r, c)
		result, err := p.wait(ctx, r, shared)
		if err != nil || !shared.mayHaveImageOf(ctx, outdated) {
			return result, err
		}
	}
}

// need has a pull go before the early ones, even those that have a slot. The caller holds p.mu.
func (p *puller) need(shared *sharedPull, priority int) {
	shared.ticket.Raise(priority)
	wasNeeded := shared.isNeeded
	shared.isNeeded = true
	if !wasNeeded && !shared.hasSlot() {
		p.cancelOneEarlyPull()
	}
}

// cancelOneEarlyPull frees a slot, if a pull has one that no container has waited for.
func (p *puller) cancelOneEarlyPull() {
	for _, pulls := range p.pulls {
		for _, other := range pulls {
			if !other.isNeeded && other.hasSlot() {
				other.gaveWay = true
				p.retire(other)
				return
			}
		}
	}
}

func (s *sharedPull) hasSlot() bool { return background.IsClosed(s.ticket.Granted()) }

// mayHaveImageOf reports whether a pull that is done may have been given the image
// of one of the others, rather than the one that it resolved. containerd answers
// with whatever the tag points to at the end of a pull, and another pull may have
// just pointed it back. Two pulls that wait for one layer do end together.
func (s *sharedPull) mayHaveImageOf(ctx context.Context, others []*sharedPull) bool {
	ctx, cancel := context.WithTimeout(ctx, overlapTime)
	defer cancel()
	return slices.ContainsFunc(others, func(other *sharedPull) bool {
		return other.endsWithin(ctx) && other.endedAt > s.begunAt && other.pulled.ref == s.pulled.ref
	})
}

// endsWithin reports whether the pull is done by the time that ctx is.
func (s *sharedPull) endsWithin(ctx context.Context) bool {
	select {
	case <-s.done:
		return true
	case <-ctx.Done():
	}
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

// underWay returns the pulls of a name that have begun.
func (p *puller) underWay(fullName string) []*sharedPull {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(p.pulls[fullName]), func(s *sharedPull) bool { return s.begunAt == 0 })
}

// join adds a waiter to a pull that serves the request, starting one if need be.
func (p *puller) join(ctx context.Context, r *request, c credential) *sharedPull {
	call := &runtimeapi.PullImageRequest{Image: r.imageSpec(r.name.tagged), SandboxConfig: r.sandboxConfig(), Auth: c.authConfig()}
	key := pullKey{
		image:          r.name.tagged,
		runtimeHandler: r.sandbox.RuntimeHandler,
		namespace:      call.GetSandboxConfig().GetMetadata().GetNamespace(),
		credential:     c.shown(),
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.pulls[r.name.full], func(s *sharedPull) bool {
		// A pull that has begun may have resolved a tag that has moved since.
		tooOld := r.policy == v1.PullAlways && s.begunAt != 0
		return s.key == key && !tooOld
	})
	var shared *sharedPull
	if i >= 0 {
		shared = p.pulls[r.name.full][i]
	} else {
		shared = p.queue(ctx, r.name.full, key, call)
	}
	shared.waiters++
	if r.early == nil {
		p.need(shared, r.priority())
	}
	return shared
}

// queue adds a pull. The caller holds p.mu.
func (p *puller) queue(ctx context.Context, fullName string, key pullKey, call *runtimeapi.PullImageRequest) *sharedPull {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	shared := &sharedPull{fullName: fullName, key: key, cancel: cancel, turn: make(chan struct{}), done: make(chan struct{})}
	shared.ticket = p.slots.Join(earlyPriority)
	p.pulls[fullName] = append(p.pulls[fullName], shared)
	go p.run(ctx, shared, call)
	return shared
}

// wait returns the outcome of a pull that was joined. The last to leave cancels it.
func (p *puller) wait(ctx context.Context, r *request, shared *sharedPull) (pulled, error) {
	if r.early != nil {
		defer context.AfterFunc(r.early.untilNeeded, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			if slices.Contains(p.pulls[shared.fullName], shared) {
				p.need(shared, r.priority())
			}
		})()
	}
	observeTurn(ctx, shared.turn)
	if r.early != nil {
		r.early.setHasTurn(true)
	}
	select {
	case <-shared.done:
		return shared.pulled, shared.err
	case <-ctx.Done():
	}
	p.mu.Lock()
	shared.waiters--
	last := shared.waiters == 0
	if last {
		p.retire(shared)
	}
	p.mu.Unlock()
	if last {
		<-shared.done
	}
	return pulled{}, ctx.Err()
}

// observeTurn waits for a pull's turn, so that observers can tell the queue from the download.
func observeTurn(ctx context.Context, turn <-chan struct{}) {
	_ = observe.Nested(ctx, nodekit.Operation{Kind: nodekit.OperationImage, Name: "AwaitTurn"}, func(ctx context.Context) error {
		select {
		case <-turn:
		case <-ctx.Done():
		}
		return ctx.Err()
	})
}

// retire ends a pull, so that none can join it. The caller holds p.mu.
func (p *puller) retire(shared *sharedPull) {
	shared.cancel()
	others := slices.DeleteFunc(p.pulls[shared.fullName], func(s *sharedPull) bool { return s == shared })
	if len(others) == 0 {
		delete(p.pulls, shared.fullName)
	} else {
		p.pulls[shared.fullName] = others
	}
}

// run makes the call when its turn has come.
func (p *puller) run(ctx context.Context, shared *sharedPull, call *runtimeapi.PullImageRequest) {
	// The next pull gets its turn only when this one has ended.
	defer shared.ticket.Leave()
	err := p.awaitTurn(ctx, shared.ticket)
	close(shared.turn)
	if err == nil {
		p.mu.Lock()
		p.clock++
		shared.begunAt = p.clock
		p.mu.Unlock()

		began := time.Now()
		var response *runtimeapi.PullImageResponse
		response, err = p.images.PullImage(ctx, call)
		shared.pulled = pulled{ref: response.GetImageRef(), took: time.Since(began)}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	p.clock++
	shared.endedAt = p.clock
	shared.err = err
	if err != nil && shared.gaveWay {
		shared.err = errGaveWay
	}
	p.retire(shared)
	close(shared.done)
}

// awaitTurn waits until the limits allow one more pull.
func (p *puller) awaitTurn(ctx context.Context, ticket *slots.Ticket) error {
	select {
	case <-ticket.Granted():
		return p.rate.Wait(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}
