package server

import (
	"encoding/json"
	"io"
	"net/http"
	"net/url"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
)

const redacted = "redacted"

func (s *Server) addHealthRoutes(mux *http.ServeMux) {
	mux.HandleFunc("GET /healthz", s.serveHealth)
	mux.HandleFunc("GET /healthz/syncloop", s.serveHealth)
	mux.HandleFunc("GET /healthz/ping", serveOK)
}

func (s *Server) serveHealth(w http.ResponseWriter, r *http.Request) {
	if s.opts.Healthy != nil {
		if err := s.opts.Healthy(); err != nil {
			logr.FromContextOrDiscard(r.Context()).Error(err, "Health check failed")
			http.Error(w, "healthz check failed", http.StatusInternalServerError)
			return
		}
	}
	serveOK(w, r)
}

func serveOK(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(w, "ok")
}

// servePods lists the pods that are wanted, with the node's own view of their status.
func (s *Server) servePods(w http.ResponseWriter, _ *http.Request) {
	list := v1.PodList{TypeMeta: metav1.TypeMeta{Kind: "PodList", APIVersion: "v1"}, Items: []v1.Pod{}}
	for snapshot := range s.pods.All() {
		if snapshot.Removed {
			continue
		}
		pod := *snapshot.Pod
		if snapshot.Status != nil {
			pod.Status = *snapshot.Status
		}
		list.Items = append(list.Items, pod)
	}
	writeJSON(w, &list)
}

func (s *Server) serveConfig(w http.ResponseWriter, _ *http.Request) {
	config := *s.opts.Config
	config.TypeMeta = metav1.TypeMeta{Kind: "KubeletConfiguration", APIVersion: kubeletconfig.SchemeGroupVersion.String()}
	config.StaticPodURL = redactURL(config.StaticPodURL)
	config.StaticPodURLHeader = map[string][]string{}
	for name := range s.opts.Config.StaticPodURLHeader {
		config.StaticPodURLHeader[name] = []string{redacted}
	}
	writeJSON(w, map[string]*kubeletconfig.KubeletConfiguration{"kubeletconfig": &config})
}

// redactURL hides the parts of a URL that may be credentials.
func redactURL(raw string) string {
	u, err := url.Parse(raw)
	if err != nil || u.Opaque != "" {
		return redacted
	}
	if u.User != nil {
		u.User = url.User(redacted)
	}
	if u.RawQuery != "" {
		u.RawQuery = redacted
	}
	u.Fragment = ""
	return u.String()
}

func writeJSON[T any](w http.ResponseWriter, value T) {
	body, err := json.Marshal(value)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body)
}
