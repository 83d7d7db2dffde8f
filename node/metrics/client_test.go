package metrics_test

import (
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/node/apiclient"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// podsOn returns a measured client that may make two requests a second.
func podsOn(t *testing.T, m *metrics.Metrics, server roundTripper) corev1.PodInterface {
	core, err := corev1.NewForConfig(&rest.Config{Host: "http://api.test", QPS: 2, Burst: 1, Transport: m.Transport(server)})
	check.Must(t, err)
	return corev1.New(apiclient.TimeRateLimit(core.RESTClient(), m.RateLimitPassed)).Pods("default")
}

func answer(code int) *http.Response {
	return &http.Response{
		StatusCode: code,
		Header:     http.Header{"Content-Type": {"application/json"}, "Retry-After": {"1"}},
		Body:       io.NopCloser(strings.NewReader(`{"kind": "Pod", "apiVersion": "v1"}`)),
	}
}

func TestWaitsForTheRateLimitAreTimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := metrics.New(store.New())
		pods := podsOn(t, m, func(r *http.Request) (*http.Response, error) {
			if r.Method == http.MethodPatch {
				check.Equal(t, "the kind of patch", r.Header.Get("Content-Type"), string(types.MergePatchType))
			}
			return answer(http.StatusOK), nil
		})
		_, err := pods.Get(t.Context(), "web", metav1.GetOptions{})
		check.Must(t, err)
		for range 3 {
			_, err := pods.Patch(t.Context(), "web", types.MergePatchType, []byte("{}"), metav1.PatchOptions{})
			check.Must(t, err)
		}
		expect(t, newRegistry(m), map[string]float64{
			"rest_client_rate_limiter_duration_seconds{host=api.test,verb=GET} sum":   0,
			"rest_client_rate_limiter_duration_seconds{host=api.test,verb=PATCH}":     3,
			"rest_client_rate_limiter_duration_seconds{host=api.test,verb=PATCH} sum": 1.5,
		})
	})
}

func TestRetriesAreCountedByTheirOwnAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const cutOff = 0
		codes := []int{http.StatusTooManyRequests, http.StatusServiceUnavailable, cutOff, http.StatusOK, http.StatusOK}
		m := metrics.New(store.New())
		pods := podsOn(t, m, func(*http.Request) (*http.Response, error) {
			code := codes[0]
			codes = codes[1:]
			if code == cutOff {
				return nil, syscall.ECONNRESET
			}
			return answer(code), nil
		})
		for range 2 {
			_, err := pods.Get(t.Context(), "web", metav1.GetOptions{})
			check.Must(t, err)
		}
		expect(t, newRegistry(m), map[string]float64{
			"rest_client_request_retries_total{code=429,host=api.test,verb=GET}":     absent,
			"rest_client_request_retries_total{code=503,host=api.test,verb=GET}":     1,
			"rest_client_request_retries_total{code=<error>,host=api.test,verb=GET}": 1,
			"rest_client_request_retries_total{code=200,host=api.test,verb=GET}":     1,
			"rest_client_requests_total{code=200,host=api.test,method=GET}":          2,
		})
	})
}
