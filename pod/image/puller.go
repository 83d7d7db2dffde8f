package image

import (
	"context"
	"errors"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// puller makes the calls to pull images, shared and within limits.
type puller struct {
	images runtimeapi.ImageServiceClient
	slots  chan struct{} // nil if unlimited
	rate   *rate.Limiter

	mu      sync.Mutex
	flights map[flightKey]*flight
}

// flightKey is what pulls must have in common to be shared. It has the credential
// so that no pod gets an image on the strength of another's, and the namespace
// because a runtime may have a signature policy for each.
type flightKey struct {
	image, runtimeHandler, namespace string
	credential                       credential
}

// flight is a pull that is under way or waits its turn.
type flight struct {
	waiters int // guarded by puller.mu
	cancel  context.CancelFunc
	done    chan struct{}
	pulled  pulled
	err     error
}

type pulled struct {
	ref  string
	took time.Duration
}

func newPuller(images runtimeapi.ImageServiceClient, options Options) *puller {
	p := &puller{images: images, rate: rate.NewLimiter(rate.Inf, 0), flights: map[flightKey]*flight{}}
	if options.MaxParallelPulls > 0 {
		p.slots = make(chan struct{}, options.MaxParallelPulls)
	}
	if options.PullQPS > 0 {
		p.rate = rate.NewLimiter(rate.Limit(options.PullQPS), max(options.PullBurst, 1))
	}
	return p
}

// pull tries each credential until one works. Its error is fit for users to read.
func (p *puller) pull(ctx context.Context, spec *runtimeapi.ImageSpec, sandbox *runtimeapi.PodSandboxConfig, credentials iter.Seq[credential]) (pulled, error) {
	var failures []string
	for c := range credentials {
		key := flightKey{spec.GetImage(), spec.GetRuntimeHandler(), sandbox.GetMetadata().GetNamespace(), c}
		result, err := p.share(ctx, key, &runtimeapi.PullImageRequest{Image: spec, SandboxConfig: sandbox, Auth: c.authConfig()})
		if err == nil || ctx.Err() != nil {
			return result, err
		}
		if message := c.redact(status.Convert(err).Message()); !slices.Contains(failures, message) {
			failures = append(failures, message)
		}
	}
	return pulled{}, errors.New(strings.Join(failures, "; "))
}

// share joins the flight for key, or begins it. The last to leave cancels it.
func (p *puller) share(ctx context.Context, key flightKey, request *runtimeapi.PullImageRequest) (pulled, error) {
	p.mu.Lock()
	f := p.flights[key]
	if f == nil {
		flightCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		f = &flight{cancel: cancel, done: make(chan struct{})}
		p.flights[key] = f
		go func() {
			f.pulled, f.err = p.call(flightCtx, request)
			p.mu.Lock()
			defer p.mu.Unlock()
			p.retire(key, f)
			close(f.done)
		}()
	}
	f.waiters++
	p.mu.Unlock()

	select {
	case <-f.done:
		return f.pulled, f.err
	case <-ctx.Done():
	}
	p.mu.Lock()
	f.waiters--
	last := f.waiters == 0
	if last {
		p.retire(key, f)
	}
	p.mu.Unlock()
	if last {
		<-f.done
	}
	return pulled{}, ctx.Err()
}

// retire ends a flight, so that none can join it. The caller holds p.mu.
func (p *puller) retire(key flightKey, f *flight) {
	f.cancel()
	if p.flights[key] == f {
		delete(p.flights, key)
	}
}

func (p *puller) call(ctx context.Context, request *runtimeapi.PullImageRequest) (pulled, error) {
	if p.slots != nil {
		select {
		case p.slots <- struct{}{}:
			defer func() { <-p.slots }()
		case <-ctx.Done():
			return pulled{}, ctx.Err()
		}
	}
	if err := p.rate.Wait(ctx); err != nil {
		return pulled{}, err
	}
	began := time.Now()
	response, err := p.images.PullImage(ctx, request)
	return pulled{response.GetImageRef(), time.Since(began)}, err
}
