package server

import (
	"context"
	"encoding/json"
	"net/http"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/internal/redact"
)

// servePods lists the pods that are wanted, with the node's own view of their status.
func (s *Server) servePods(w http.ResponseWriter, _ *http.Request) {
	list := newPodList()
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
	writeJSON(w, list)
}

// A RunningPodLister tells what runs on the node. Package pod/criruntime has one.
type RunningPodLister interface {
	// RunningPods returns the pods that run, wanted or not. Each needs only its namespace,
	// name and UID, and the names and images of its running containers. It is called concurrently.
	RunningPods(ctx context.Context) ([]v1.Pod, error)
}

func (s *Server) serveRunningPods(w http.ResponseWriter, r *http.Request) {
	pods, err := s.opts.RunningPods.RunningPods(r.Context())
	if err != nil {
		writeError(w, err)
		return
	}
	list := newPodList()
	list.Items = append(list.Items, pods...)
	writeJSON(w, list)
}

func newPodList() *v1.PodList {
	return &v1.PodList{TypeMeta: metav1.TypeMeta{Kind: "PodList", APIVersion: "v1"}, Items: []v1.Pod{}}
}

func (s *Server) serveConfig(w http.ResponseWriter, _ *http.Request) {
	config := *s.opts.Config
	config.TypeMeta = metav1.TypeMeta{Kind: "KubeletConfiguration", APIVersion: kubeletconfig.SchemeGroupVersion.String()}
	config.StaticPodURL = redact.URL(config.StaticPodURL)
	config.StaticPodURLHeader = redact.Header(config.StaticPodURLHeader)
	// The kubelet too names the files of its self-signed certificate.
	if selfSigned, ok := s.certificate.(*selfSignedCertificate); ok && selfSigned.dir != "" {
		config.TLSCertFile, config.TLSPrivateKeyFile = selfSigned.paths()
	}
	writeJSON(w, map[string]*kubeletconfig.KubeletConfiguration{"kubeletconfig": &config})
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
