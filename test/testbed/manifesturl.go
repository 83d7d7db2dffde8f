package testbed

import (
	"encoding/json"
	"net/http"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
)

// ManifestServerSecret is what a [ManifestServer] wants in a header and in the query.
const ManifestServerSecret = "secret-of-the-manifest-server"

// ManifestServer serves static pods to a node's staticPodURL. It is down until it is given some.
type ManifestServer struct {
	url  string
	body atomic.Pointer[[]byte]
}

// NewManifestServer starts a server that lasts as long as the test.
func NewManifestServer(t TB) *ManifestServer {
	t.Helper()
	listener := Listen(t)
	s := &ManifestServer{url: "http://" + listener.Addr().String() + "/pods?key=" + ManifestServerSecret}
	server := &http.Server{Handler: http.HandlerFunc(s.answer)}
	go func() { _ = server.Serve(listener) }() // It ends with Close.
	t.Cleanup(func() { server.Close() })
	return s
}

func (s *ManifestServer) answer(w http.ResponseWriter, r *http.Request) {
	switch body := s.body.Load(); {
	case r.Header.Get("Token") != ManifestServerSecret || r.FormValue("key") != ManifestServerSecret:
		w.WriteHeader(http.StatusForbidden)
	case body == nil:
		w.WriteHeader(http.StatusServiceUnavailable)
	default:
		_, _ = w.Write(*body)
	}
}

// Configure has a node ask the server every second. It fits [NodeOptions.Config].
func (s *ManifestServer) Configure(c *kubeletconfig.KubeletConfiguration) {
	c.StaticPodURL = s.url
	c.StaticPodURLHeader = map[string][]string{"Token": {ManifestServerSecret}}
	c.HTTPCheckFrequency.Duration = time.Second
}

// Serve answers with a PodList from now on, or with an empty body if there are no pods.
func (s *ManifestServer) Serve(t TB, pods ...*v1.Pod) {
	t.Helper()
	list := v1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}}
	for _, pod := range pods {
		list.Items = append(list.Items, *pod)
	}
	body, err := json.Marshal(list)
	must(t, err)
	if len(pods) == 0 {
		body = nil
	}
	s.body.Store(&body)
}

// Fail answers with 503 from now on.
func (s *ManifestServer) Fail() { s.body.Store(nil) }
