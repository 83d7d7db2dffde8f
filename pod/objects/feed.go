package objects

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/nodeauth"
)

// maxRetryDelay bounds how long after an outage a watch resumes.
const maxRetryDelay = 10 * time.Second

// feed is a selection of API objects that can be listed and watched.
type feed struct {
	*cache.ListWatch
	name string
}

// listWatcher is a typed client whose lists are of type L.
type listWatcher[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

func newFeed[L runtime.Object](name string, client listWatcher[L], fieldSelector string) feed {
	return feed{name: name, ListWatch: &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.FieldSelector = fieldSelector
			return client.List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = fieldSelector
			return client.Watch(ctx, options)
		},
	}}
}

// IsWatchListSemanticsUnSupported makes the reflector begin with a plain list,
// which the API server answers from its cache at once. A streaming list first
// waits for that cache to catch up with etcd, on the path of a pod's start.
func (feed) IsWatchListSemanticsUnSupported() bool { return true }

// copyTo keeps a store up to date until ctx is done. Unlike Reflector.Run, it
// retries within milliseconds at first, and hands its errors to failed.
func (f feed) copyTo(ctx context.Context, store cache.ReflectorStore, failed func(error)) {
	log := logr.FromContextOrDiscard(ctx)
	ctx = logr.NewContext(ctx, log.V(2))
	reflector := cache.NewReflectorWithOptions(f, nil, store, cache.ReflectorOptions{
		Name:            f.name,
		Logger:          &log,
		MinWatchTimeout: 30 * time.Minute,
		Backoff:         &wait.Backoff{Duration: time.Second / 2, Factor: 2, Jitter: 0.5, Steps: 10, Cap: maxRetryDelay},
	})
	retries := backoff.Policy{Initial: nodeauth.FirstRetry, Max: maxRetryDelay}
	for delay := retries.Initial; ; delay = retries.Next(delay) {
		began := time.Now()
		if err := reflector.ListAndWatchWithContext(ctx); err != nil && ctx.Err() == nil {
			failed(err)
			if delay > nodeauth.MaxLag && delay < maxRetryDelay {
				log.Error(err, "Can't follow API objects; still trying", "objects", f.name)
			}
		} else if time.Since(began) > time.Minute {
			delay = nodeauth.FirstRetry
		}
		if background.Sleep(ctx, backoff.Jitter(delay)) != nil {
			return
		}
	}
}
