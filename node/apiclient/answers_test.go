package apiclient

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// proxy answers every request with a success of its own, or never if that is empty.
type proxy struct{ contentType, body string }

func (p proxy) RoundTrip(request *http.Request) (*http.Response, error) {
	if p.body == "" {
		<-request.Context().Done()
		return nil, request.Context().Err()
	}
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {p.contentType}}, Body: io.NopCloser(strings.NewReader(p.body))}, nil
}

func TestOnlyAListPassesForOne(t *testing.T) {
	const json = "application/json"
	for p, isList := range map[proxy]bool{
		{json, `{"kind": "PodList", "apiVersion": "v1", "metadata": {"resourceVersion": "1"}}`}: true,

		{json, `{}`}:               false,
		{"Application/JSON", `{}`}: false,
		{"application/yaml", `{}`}: false,
		{"text/html", "<p>"}:       false,
		{}:                         false,

		{json, `{"kind": "Status", "apiVersion": "v1", "status": "Success"}`}: false,
		{json, `{"kind": "Pod", "apiVersion": "v1"}`}:                         false,
	} {
		synctest.Test(t, func(t *testing.T) {
			client, err := corev1.NewForConfig(newClient(t, Options{Config: &rest.Config{Host: "http://api", Transport: p}}).Config())
			check.Must(t, err)
			if _, err := client.Pods("").List(t.Context(), metav1.ListOptions{}); (err == nil) != isList {
				t.Errorf("%v gives %v", p, err)
			}
		})
	}
}
