//go:build e2e

// Package image tests how a node gets images from a registry with authentication, and collects them.
package image

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	check.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check.Must(t, os.WriteFile(path, []byte(content), 0o700))
	return path
}

// passwordPrefix and a user's name make that user's password.
const passwordPrefix = "password-of-"

// newRegistry serves public/* to anyone, and USER/* to that user alone.
func newRegistry(t *testing.T) *testbed.Registry {
	return testbed.NewRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			owner, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/v2/"), "/")
			if user, password, _ := r.BasicAuth(); owner != "public" && (user != owner || password != passwordPrefix+owner) {
				w.Header().Set("WWW-Authenticate", `Basic realm="registry"`)
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r)
		})
	})
}

// dockerConfig is a config.json with a user's login for the images whose names start with key.
func dockerConfig(key, user string) string {
	return fmt.Sprintf(`{"auths": {%q: {"username": %q, "password": %q}}}`, key, user, passwordPrefix+user)
}

// stoppedNode returns a node with the given Docker config, which keeps it from reading the host's.
func stoppedNode(t *testing.T, config string, options testbed.NodeOptions) *testbed.Node {
	options.Stopped = true
	node := testbed.SharedCluster(t).AddNode(t, options)
	writeFile(t, filepath.Join(node.RootDir, "config.json"), config)
	return node
}

// edition describes an image whose ID is its own, and whose /etc/edition holds the text.
func edition(name, text string) testbed.Image {
	return testbed.Image{Name: name, Files: map[string]testbed.File{"/etc/edition": {Content: text}}}
}

// reader returns a pod that ends with the /etc/edition of its image as its termination message.
func reader(name, image string, policy v1.PullPolicy) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Shell("main", "cat /etc/edition >/dev/termination-log"))
	pod.Spec.RestartPolicy, pod.Spec.AutomountServiceAccountToken = v1.RestartPolicyNever, new(false)
	pod.Spec.Containers[0].Image, pod.Spec.Containers[0].ImagePullPolicy = image, policy
	return pod
}

func expectEdition(t *testing.T, pod *testbed.Pod, want string) v1.ContainerStatus {
	t.Helper()
	status := pod.WaitContainer(t, "main", "terminated", func(s v1.ContainerStatus) bool { return s.State.Terminated != nil })
	check.Equal(t, "edition that "+pod.Name+" ran", status.State.Terminated.Message, want)
	return status
}

// waitingMessage waits until the pod has been shown waiting for the reason.
func waitingMessage(t *testing.T, pod *testbed.Pod, reason string) string {
	t.Helper()
	got := pod.WaitSeen(t, "in "+reason, func(p *v1.Pod) bool {
		waiting := testbed.ContainerStatus(p, "main").State.Waiting
		return waiting != nil && waiting.Reason == reason
	})
	check.Equal(t, "phase in "+reason, got.Status.Phase, v1.PodPending)
	return testbed.ContainerStatus(got, "main").State.Waiting.Message
}

// imageID returns "" if the runtime has no image of that name or ID.
func imageID(t *testing.T, runtime *testbed.Runtime, image string) string {
	t.Helper()
	response, err := runtime.CRI.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: image}})
	check.Must(t, err)
	return response.GetImage().GetId()
}
