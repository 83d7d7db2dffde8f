package offline

import (
	"cmp"
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	resourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
)

// missingClaims returns the ResourceClaims that a pod has been started with, and that the cache
// has not seen. An agent that adopts a running pod has no cause to read them.
func (e *entry) missingClaims() (missing []ref) {
	if e.isUnwanted() || e.images.Len() == 0 {
		return nil
	}
	for r := range e.needs.own {
		if _, known := e.objects[r]; r.Resource == resourceClaims && !known {
			missing = append(missing, r)
		}
	}
	return missing
}

func (c *Cache) noticeMissingClaims(e *entry) {
	if len(e.missingClaims()) > 0 {
		background.Notify(c.claimMissing)
	}
}

// fetchMissingClaims reads them through the cache, until ctx ends.
func (c *Cache) fetchMissingClaims(ctx context.Context) {
	repeat(ctx, c.claimMissing, writePause, func() (failure error) {
		missing := sets.New[ref]()
		c.change(func() {
			for _, e := range c.entries {
				missing.Insert(e.missingClaims()...)
			}
		})
		for r := range missing {
			failure = cmp.Or(failure, c.fetchClaim(ctx, r))
		}
		return failure
	})
}

func (c *Cache) fetchClaim(ctx context.Context, r ref) error {
	client, err := resourcev1.NewForConfig(c.api)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	_, err = client.ResourceClaims(r.Namespace).Get(ctx, r.Name, metav1.GetOptions{})
	return err
}
