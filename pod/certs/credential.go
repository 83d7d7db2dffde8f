package certs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/wallclock"
)

const (
	// patience is how long a pod waits in silence for its first certificate.
	patience = 10 * time.Second
	// refreshSpread keeps certificates that were issued together from being refreshed together.
	refreshSpread = 5 * time.Minute
	// minRefresh keeps a signer that names a time in the past from being flooded.
	minRefresh = time.Minute
	// refusalPause is the wait after a signer's no, which only a change of the signer can cure.
	refusalPause = 10 * time.Minute
	// overdue is how long a refresh may take without a warning.
	overdue       = 10 * time.Minute
	overdueReason = "CertificateOverdueForRefresh"
)

var errNotIssued = errors.New("credential bundle is not issued yet")

// source names a podCertificate within its pod.
type source struct {
	volume string
	index  int
}

// credential is the state of one source. The manager's lock guards current and obstacle.
type credential struct {
	stop func()
	// answered is closed when the first certificate has been issued or refused, or patience is over.
	answered chan struct{}
	// current is nil until the first has been issued, and obstacle says why.
	current  *issued
	obstacle error
}

// Credentials returns the private key and the certificate chain, both in PEM, for the source
// with that index in a projected volume of the pod. The first call requests them, and waits a
// few seconds. If it fails, the work goes on, and the listeners are told of the result.
func (m *Manager) Credentials(ctx context.Context, pod *v1.Pod, volume *v1.Volume, index int) (key, chain []byte, err error) {
	var c *credential
	m.change(func() {
		if m.credentials[pod.UID] == nil {
			m.credentials[pod.UID] = map[source]*credential{}
		}
		at := source{volume.Name, index}
		if c = m.credentials[pod.UID][at]; c == nil {
			c = m.newCredential(ctx, pod, volume.Projected.Sources[index].PodCertificate)
			m.credentials[pod.UID][at] = c
		}
	})
	select {
	case <-c.answered:
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if c.current == nil {
		return nil, nil, c.obstacle
	}
	return c.current.key, c.current.chain, nil
}

func (m *Manager) newCredential(ctx context.Context, pod *v1.Pod, projection *v1.PodCertificateProjection) *credential {
	c := &credential{answered: make(chan struct{}), obstacle: errNotIssued}
	r := &refresher{Manager: m, credential: c, pod: pod, projection: projection, answer: sync.OnceFunc(func() { close(c.answered) })}
	c.stop = start(ctx, r.run)
	return c
}

// refresher keeps one credential current.
type refresher struct {
	*Manager
	credential *credential
	pod        *v1.Pod
	projection *v1.PodCertificateProjection
	answer     func()
}

func (r *refresher) run(ctx context.Context) {
	defer time.AfterFunc(patience, r.answer).Stop()
	for next := r.obtain(ctx); next != nil; next = r.refresh(ctx) {
		r.change(func() { r.credential.current, r.credential.obstacle = next, errNotIssued })
		r.answer()
		r.notify(r.pod.UID)
		awaitAge(ctx, next.requested, max(next.refreshAge, minRefresh)+rand.N(refreshSpread))
	}
}

// refresh is obtain, with a warning if that takes long. A signer that is silent causes no failure.
func (r *refresher) refresh(ctx context.Context) *issued {
	defer time.AfterFunc(overdue, func() {
		event.Pod(r.opts.Recorder, r.pod).Warningf(overdueReason, "The certificate of signer %q was due for a refresh %v ago", r.projection.SignerName, overdue)
	}).Stop()
	return r.obtain(ctx)
}

// obtain returns a new key with its certificate, or nil if ctx ends first.
func (r *refresher) obtain(ctx context.Context) *issued {
	var key *privateKey // It outlasts failed requests, since one may take seconds to make.
	for retrier := retries.Retrier(); ctx.Err() == nil; {
		var next *issued
		var err error
		if key == nil {
			key, err = newPrivateKey(r.projection.KeyType)
		}
		if err == nil {
			next, err = r.request(ctx, key)
		}
		if err == nil || ctx.Err() != nil {
			return next
		}

		r.report(ctx, err)
		if _, refused := errors.AsType[*refusalError](err); refused {
			_ = background.Sleep(ctx, refusalPause)
		} else {
			_ = retrier.Wait(ctx)
		}
	}
	return nil
}

// report tells of a failure, unless it is the same as the last.
func (r *refresher) report(ctx context.Context, err error) {
	obstacle := fmt.Errorf("%w: %w", errNotIssued, err)
	var isNew, isRefresh bool
	r.change(func() {
		isNew, isRefresh = obstacle.Error() != r.credential.obstacle.Error(), r.credential.current != nil
		r.credential.obstacle = obstacle
	})
	events := event.Pod(r.opts.Recorder, r.pod)
	refusal, refused := errors.AsType[*refusalError](err)
	switch {
	case refused:
		r.answer()
		events.Warningf(refusal.condition.Type, "%v", err)
	case !isNew:
	case isRefresh:
		events.Warningf(overdueReason, "The certificate of signer %q can't be refreshed: %v", r.projection.SignerName, err)
	default:
		logr.FromContextOrDiscard(ctx).V(1).Info("Can't request a pod's certificate; still trying", "signer", r.projection.SignerName, "err", err)
	}
}

// awaitAge waits until an instant is that old, even across a suspension of the machine, or until ctx ends.
func awaitAge(ctx context.Context, since wallclock.Instant, age time.Duration) {
	for ctx.Err() == nil && since.Age(ctx) < age {
		ctx, cancel := context.WithTimeout(ctx, age-since.Age(ctx))
		_ = wallclock.Now(ctx).AwaitJump(ctx)
		cancel()
	}
}
