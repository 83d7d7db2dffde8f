// Package apiwatch keeps a copy of some API objects, whatever happens to the server.
//
// It is client-go's reflector, but for when it lists again. A reflector resumes a broken
// watch from its last resource version. If etcd was restored from a backup meanwhile, that
// version is in the future, and the watch stays silent about all that comes before it.
package apiwatch

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

const (
	// steadyAfter is how long a watch must last for its end to be no failure.
	steadyAfter  = time.Minute
	relistSpread = 3 * time.Second
)

// Client is a typed client whose lists are of type L.
type Client[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Options say what to follow, and how.
type Options struct {
	// Name is for the log.
	Name          string
	FieldSelector string
	// Thrifty lets the first list come from a server's cache, which may lag, and resumes
	// a watch that has lasted its whole time. Otherwise each watch has its own list.
	Thrifty bool
	// WatchLifetime, and up to as much again, bounds how long a watch that has died in
	// silence goes unnoticed. Less than five minutes counts as five.
	WatchLifetime time.Duration
	// Retries spaces out the lists.
	Retries backoff.Policy
	// OnError is told of each failure.
	OnError func(error)
}

var errListAgain = errors.New("the watch has ended")

// Follow keeps the store up to date until ctx ends.
func Follow[L runtime.Object](ctx context.Context, client Client[L], store cache.ReflectorStore, opts Options) {
	log := logr.FromContextOrDiscard(ctx).V(2)
	ctx = logr.NewContext(ctx, log) // or the reflector would use klog's global logger
	retries := opts.Retries.Retrier()
	feed := &feed[L]{client: client, opts: opts}
	for {
		began := time.Now()
		err := feed.follow(ctx, store)
		if err != nil && ctx.Err() == nil && !errors.Is(err, errListAgain) {
			opts.OnError(err)
		}
		if time.Since(began) > steadyAfter {
			retries.Reset()
			// A server that restarts breaks every node's watches at the same moment.
			if opts.Thrifty {
				_ = background.Sleep(ctx, rand.N(relistSpread))
			}
		}
		if retries.Wait(ctx) != nil {
			return
		}
	}
}

// feed is what a reflector lists and watches.
type feed[L runtime.Object] struct {
	client Client[L]
	opts   Options

	hasListed bool
	// endWatch ends the last watch since the list. It is nil before the first.
	endWatch context.CancelFunc
	// watchDue is when the server was asked to end that watch, and watchCtx is its context.
	watchDue time.Time
	watchCtx context.Context
}

// follow makes one list, and watches from there for as long as that can be trusted.
func (f *feed[L]) follow(ctx context.Context, store cache.ReflectorStore) error {
	log := logr.FromContextOrDiscard(ctx)
	// A reflector lists on a goroutine that may outlast it, so that must read nothing that changes.
	mayLag := f.opts.Thrifty && !f.hasListed
	list := func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return f.list(ctx, options, mayLag)
	}
	calls := plainList{&cache.ListWatch{ListWithContextFunc: list, WatchFuncWithContext: f.watch}}
	reflector := cache.NewReflectorWithOptions(calls, nil, store, cache.ReflectorOptions{
		Name: f.opts.Name, TypeDescription: f.opts.Name, Logger: &log, MinWatchTimeout: f.opts.WatchLifetime,
	})
	err := reflector.ListAndWatchWithContext(ctx)
	if f.endWatch != nil {
		f.endWatch()
		f.endWatch = nil
	}
	f.hasListed = f.hasListed || reflector.LastSyncResourceVersion() != ""
	return err
}

func (f *feed[L]) list(ctx context.Context, options metav1.ListOptions, mayLag bool) (runtime.Object, error) {
	options.FieldSelector = f.opts.FieldSelector
	if !mayLag {
		options.ResourceVersion = "" // That asks for the present, and not for any version.
	}
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	return f.client.List(ctx, options)
}

func (f *feed[L]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if f.endWatch != nil {
		endedInOrder := f.watchCtx.Err() == nil && !time.Now().Before(f.watchDue)
		f.endWatch()
		if !endedInOrder || !f.opts.Thrifty {
			return nil, errListAgain
		}
	}
	options.FieldSelector = f.opts.FieldSelector
	f.watchDue = time.Now().Add(time.Duration(*options.TimeoutSeconds) * time.Second)
	f.watchCtx, f.endWatch = context.WithDeadline(ctx, f.watchDue.Add(apicall.MaxTimeout))

	unanswered := time.AfterFunc(apicall.MaxTimeout, f.endWatch)
	defer unanswered.Stop()
	events, err := f.client.Watch(f.watchCtx, options)
	if err != nil {
		// It is not wrapped, because the reflector would retry some errors without a list.
		return nil, fmt.Errorf("watching: %s", err.Error())
	}
	return events, nil
}

// plainList keeps a reflector from streaming its lists. A streaming list first waits for
// the server's cache to catch up with etcd, and its retries ignore cancellation.
type plainList struct{ *cache.ListWatch }

func (plainList) IsWatchListSemanticsUnSupported() bool { return true }
