package objects

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/nodekit/nodekit/internal/apiwatch"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/nodeauth"
)

// maxRetryDelay bounds how long after an outage a watch resumes.
const maxRetryDelay = 10 * time.Second

// A feed keeps a store up to date with some API objects until ctx ends, and hands its
// errors to failed.
type feed func(ctx context.Context, store cache.ReflectorStore, failed func(error))

func newFeed[L runtime.Object](name string, client apiwatch.Client[L], fieldSelector string) feed {
	return func(ctx context.Context, store cache.ReflectorStore, failed func(error)) {
		began := time.Now()
		var logged string
		apiwatch.Follow(ctx, client, store, apiwatch.Options{
			Name:          name,
			FieldSelector: fieldSelector,
			Thrifty:       true,
			WatchLifetime: 30 * time.Minute,
			Retries:       backoff.Policy{Initial: nodeauth.FirstRetry, Max: maxRetryDelay},
			OnError: func(err error) {
				failed(err)
				if time.Since(began) > nodeauth.MaxLag && err.Error() != logged {
					logged = err.Error()
					logr.FromContextOrDiscard(ctx).Error(err, "Can't follow API objects; still trying", "objects", name)
				}
			},
		})
	}
}
