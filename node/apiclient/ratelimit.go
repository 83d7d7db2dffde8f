package apiclient

import (
	"context"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
)

// TimeRateLimit returns a client that tells how long each of its requests has waited for the
// rate limit. client-go itself tells only a hook of the whole process. Report must not block.
//
//	core = corev1.New(apiclient.TimeRateLimit(core.RESTClient(), report))
func TimeRateLimit(client rest.Interface, report func(verb, host string, waited time.Duration)) rest.Interface {
	if client.GetRateLimiter() == nil {
		return client
	}
	return timedClient{client, client.Get().URL().Host, report}
}

type timedClient struct {
	rest.Interface
	host   string
	report func(verb, host string, waited time.Duration)
}

func (c timedClient) Verb(verb string) *rest.Request {
	return c.Interface.Verb(verb).Throttle(timedLimiter{c.GetRateLimiter(), c, verb})
}

func (c timedClient) Get() *rest.Request    { return c.Verb(http.MethodGet) }
func (c timedClient) Post() *rest.Request   { return c.Verb(http.MethodPost) }
func (c timedClient) Put() *rest.Request    { return c.Verb(http.MethodPut) }
func (c timedClient) Delete() *rest.Request { return c.Verb(http.MethodDelete) }

func (c timedClient) Patch(kind types.PatchType) *rest.Request {
	return c.Verb(http.MethodPatch).SetHeader("Content-Type", string(kind))
}

// timedLimiter is a client's limiter, for one request.
type timedLimiter struct {
	flowcontrol.RateLimiter
	client timedClient
	verb   string
}

func (l timedLimiter) Wait(ctx context.Context) error {
	began := time.Now()
	err := l.RateLimiter.Wait(ctx)
	l.client.report(l.verb, l.client.host, time.Since(began))
	return err
}
