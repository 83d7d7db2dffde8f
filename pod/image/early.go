package image

import (
	"context"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
)

// earlyPull is a pull that was begun before anything needed its image. It records no
// event and no back-off: that is left to the container, when its turn comes.
type earlyPull struct {
	request *request
	// unwanted ends when the pod no longer needs the image.
	unwanted context.Context
	cancel   context.CancelFunc

	// running is held for as long as the pull runs.
	running chan struct{}

	mu sync.Mutex
	// outcome is nil until the pull has ended, and stays so if the image was present.
	outcome *pullOutcome
	// claimed means that the image has been asked for since.
	claimed bool
}

// newEarlyPull takes a reading of the puller's clock.
func newEarlyPull(r *request, now uint64) *earlyPull {
	r.isEarly = true
	r.askedAt = now
	e := &earlyPull{request: r, running: make(chan struct{}, 1)}
	e.unwanted, e.cancel = context.WithCancel(context.Background())
	return e
}

func (e *earlyPull) run(ctx context.Context, pull func(context.Context, *request) *pullOutcome) {
	e.running <- struct{}{}
	defer func() { <-e.running }()
	if e.unwanted.Err() != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.unwanted, cancel)()

	outcome := pull(ctx, e.request)
	if outcome == nil || ctx.Err() != nil {
		return
	}
	if outcome.err != nil {
		logr.FromContextOrDiscard(ctx).V(2).Info("Failed to pull an image ahead", "image", e.request.name.written, "err", outcome.err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.outcome = outcome
}

// headStart is what a request gains from an early pull of its image.
type headStart struct {
	// pulled is the early pull's outcome, if that was a success.
	pulled *pullOutcome
	// failed is its outcome if that is a failure which stands for the request's own.
	failed *pullOutcome
	// askedAt, unless it is zero, stands for the request's own.
	askedAt uint64
}

// claim returns the head start, once. Only the pod's first container takes the early pull
// for its own. Any other has waited for containers that may have moved the tag, or mended the pull.
func (e *earlyPull) claim() headStart {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.claimed {
		return headStart{}
	}
	e.claimed = true
	switch {
	case e.outcome != nil && e.outcome.err == nil:
		return headStart{pulled: e.outcome}
	case !e.request.isFirst:
		return headStart{}
	case e.outcome == nil:
		return headStart{askedAt: e.request.askedAt}
	case time.Since(e.outcome.endedAt) < failureShown:
		return headStart{failed: e.outcome}
	default:
		return headStart{}
	}
}

// earlyPulls has the early pulls of each pod, by the image's name as it is written. The zero
// value is ready for use.
type earlyPulls struct {
	mu   sync.Mutex
	pods map[types.UID]map[string]*earlyPull
}

func (p *earlyPulls) has(pod types.UID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pods[pod] != nil
}

// add reports false if the pod has been added before.
func (p *earlyPulls) add(pod types.UID, pulls []*earlyPull) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pods[pod] != nil {
		return false
	}
	if p.pods == nil {
		p.pods = map[types.UID]map[string]*earlyPull{}
	}
	p.pods[pod] = map[string]*earlyPull{}
	for _, early := range pulls {
		p.pods[pod][early.request.name.written] = early
	}
	return true
}

func (p *earlyPulls) claim(r *request) headStart {
	p.mu.Lock()
	defer p.mu.Unlock()
	if early := p.pods[r.pod.UID][r.name.written]; early != nil {
		return early.claim()
	}
	return headStart{}
}

func (p *earlyPulls) cancelAllBut(pod types.UID, needed map[string]bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for image, early := range p.pods[pod] {
		if !needed[image] {
			early.cancel()
		}
	}
}

// remove returns once none of the pod's pulls runs, so that none takes a hold on an image
// after the pod's clean-up.
func (p *earlyPulls) remove(ctx context.Context, pod types.UID) error {
	p.cancelAllBut(pod, nil)
	p.mu.Lock()
	pulls := p.pods[pod] // A pod's map does not change once it is filled.
	p.mu.Unlock()
	for _, early := range pulls {
		select {
		case early.running <- struct{}{}:
			<-early.running
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.pods, pod)
	return nil
}
