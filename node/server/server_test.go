package server_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// addPod adds a pod in the namespace "ns", with a container for each status.
func (r *rig) addPod(source nodekit.PodSource, name string, uid types.UID, statuses ...v1.ContainerStatus) {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: uid}}
	for _, status := range statuses {
		pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: status.Name})
	}
	r.pods.Put(source, pod)
	r.pods.SetStatus(uid, &v1.PodStatus{Phase: v1.PodRunning, ContainerStatuses: statuses})
}

func running(name, id string) v1.ContainerStatus {
	return v1.ContainerStatus{Name: name, ContainerID: "cri://" + id, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}
}

func TestPlainPortServesOnlyHealth(t *testing.T) {
	r := newRig(t)
	var sick atomic.Bool
	r.options.Healthy = func() error {
		if sick.Load() {
			return errors.New("private detail")
		}
		return nil
	}
	r.api.setDown(true)
	r.start()
	const plain = "GET http://" + healthzAddress
	r.expect("", plain+"/healthz", http.StatusOK, "ok")
	for _, path := range []string{"/pods", "/configz", "/metrics", "/debug/pprof/heap"} {
		r.expect("", plain+path, http.StatusNotFound, "")
	}
	sick.Store(true)
	if body := r.expect("", plain+"/healthz", http.StatusInternalServerError, ""); strings.Contains(body, "private") {
		t.Errorf("the reason is shown: %s", body)
	}
}

func TestPodsAndTheirMetrics(t *testing.T) {
	r := newRig(t).start()
	done := v1.ContainerStatus{Name: "job", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}}
	r.addPod(nodekit.SourceAPI, "web", "1", running("a", "a"), running("b", "b"))
	r.addPod(nodekit.SourceFile, "static", "2", running("a", "c"))
	r.pods.SetMirror("2", &v1.Pod{})
	r.addPod(nodekit.SourceAPI, "finished", "3")
	r.pods.SetStatus("3", &v1.PodStatus{Phase: v1.PodSucceeded, ContainerStatuses: []v1.ContainerStatus{done}})
	r.addPod(nodekit.SourceAPI, "removed", "4", running("a", "d"))
	r.pods.Remove("4")

	var list v1.PodList
	check.Must(t, json.Unmarshal([]byte(r.expect(admin, "GET /pods", http.StatusOK, `"kind":"PodList"`)), &list))
	var got []string
	for _, pod := range list.Items {
		got = append(got, pod.Name+" "+string(pod.Status.Phase))
	}
	if want := "web Running, static Running, finished Succeeded"; strings.Join(got, ", ") != want {
		t.Errorf("/pods has %q, want %s", got, want)
	}
	for _, series := range []string{
		`kubelet_running_pods 3`, `kubelet_mirror_pods 1`, `kubelet_node_name{node="node-1"} 1`,
		`kubelet_running_containers{container_state="running"} 4`, `kubelet_running_containers{container_state="exited"} 1`,
		`kubelet_desired_pods{static=""} 2`, `kubelet_desired_pods{static="true"} 1`, `kubelet_active_pods{static=""} 1`,
	} {
		r.expect(admin, "GET /metrics", http.StatusOK, "\n"+series+"\n")
	}
}

func TestAFailingCollectorSpoilsNoOther(t *testing.T) {
	r := newRig(t).start(func(s *server.Server) {
		desc := prometheus.NewDesc("broken", "", nil, nil)
		s.Register("/metrics", prometheus.CollectorFunc(func(metrics chan<- prometheus.Metric) {
			metrics <- prometheus.NewInvalidMetric(desc, errors.New("no"))
		}))
	})
	r.expect(admin, "GET /metrics", http.StatusOK, "kubelet_running_pods 0")
}

func TestConfigzHasNoSecret(t *testing.T) {
	for _, url := range []string{"https://user:s3cret@pods.test/", "https://s3cret@pods.test/", "https://pods.test/?key=s3cret#s3cret", "user:s3cret@pods.test", "://s3cret"} {
		r := newRig(t)
		config := r.options.Config
		config.MaxPods, config.StaticPodURL, config.StaticPodURLHeader = 42, url, map[string][]string{"Authorization": {"s3cret"}}
		if body := r.start().expect(admin, "GET /configz", http.StatusOK, `"maxPods":42`); strings.Contains(body, "s3cret") {
			t.Errorf("with %s, /configz is %s", url, body)
		}
		if config.StaticPodURL != url || config.StaticPodURLHeader["Authorization"][0] != "s3cret" {
			t.Error("the caller's configuration was changed")
		}
	}
}

func TestDebuggingHandlersCanBeTurnedOff(t *testing.T) {
	runtime := critest.Start(critest.Options{})
	t.Cleanup(runtime.Close)
	r := newRig(t)
	r.options.CRI, r.options.Logs, r.options.Config.EnableDebuggingHandlers = runtime.Client(), logFunc(nil), new(false)
	r.start()
	for _, path := range []string{"/containerLogs/ns/web/main", "/exec/ns/web/main", "/attach/ns/web/main", "/portForward/ns/web", "/debug/pprof/heap"} {
		r.expect(admin, "GET "+path, http.StatusMethodNotAllowed, "Debug endpoints are disabled.")
	}

	r = newRig(t)
	r.options.Config.EnableProfilingHandler = new(false)
	r.start().expect(admin, "GET /debug/pprof/heap", http.StatusMethodNotAllowed, "profiling endpoint is disabled.")
}

func TestProfiles(t *testing.T) {
	r := newRig(t).start()
	r.expect(admin, "GET /debug/pprof/goroutine?debug=1", http.StatusOK, "goroutine profile: total")
	r.expect(admin, "GET /debug/pprof/profile?seconds=0", http.StatusOK, "\x1f\x8b")
	r.expect(admin, "GET /debug/pprof/nonsense", http.StatusNotFound, "")

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	r.expect(admin, "GET /debug/pprof/heap?gc=1", http.StatusOK, "\x1f\x8b")
	if runtime.ReadMemStats(&after); after.NumForcedGC == before.NumForcedGC {
		t.Error("gc=1 collected no garbage")
	}
}

func TestHeadersAreLimited(t *testing.T) {
	r := newRig(t).start()
	r.expect(admin, "GET /healthz", http.StatusOK, "ok", "Padding: "+strings.Repeat("x", 900<<10))
	conn, err := r.dial()
	check.Must(t, err)
	go fmt.Fprintf(conn, "GET /healthz HTTP/1.1\r\nHost: node\r\nPadding: %s\r\n\r\n", strings.Repeat("x", 2<<20))
	if status, err := bufio.NewReader(conn).ReadString('\n'); !strings.Contains(status, " 431 ") {
		t.Errorf("got %q, %v; want 431", status, err)
	}
}

func TestQuietConnectionsAreClosed(t *testing.T) {
	const head = "GET /healthz HTTP/1.1\r\nHost: node\r\n"
	for name, c := range map[string]struct {
		sent  string
		after time.Duration
	}{
		"no request":           {"", 30 * time.Second},
		"half a request":       {head, 30 * time.Second},
		"idle after a request": {head + "Authorization: Bearer admin\r\n\r\n", 90 * time.Second},
		"refused":              {head + "\r\n", 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				conn, err := newRig(t).start().dial()
				check.Must(t, err)
				start := time.Now()
				_, err = io.WriteString(conn, c.sent)
				check.Must(t, err)
				_, _ = io.Copy(io.Discard, conn)
				if took := time.Since(start); took != c.after {
					t.Errorf("closed after %v, want %v", took, c.after)
				}
			})
		})
	}
	synctest.Test(t, func(t *testing.T) {
		conn, err := newRig(t).start().ports[httpsAddress].Dial()
		check.Must(t, err)
		start := time.Now()
		if _, _ = io.Copy(io.Discard, conn); time.Since(start) != 30*time.Second {
			t.Errorf("with no handshake, closed after %v", time.Since(start))
		}
	})
}

func TestNewNamesTheBadField(t *testing.T) {
	type config = kubeletconfig.KubeletConfiguration
	for field, spoil := range map[string]func(*config){
		"authorization.mode":     func(c *config) { c.Authorization.Mode = "Sometimes" },
		"clientCAFile":           func(c *config) { c.Authentication.X509.ClientCAFile = c.TLSPrivateKeyFile },
		"tlsCertFile":            func(c *config) { c.TLSCertFile = c.Authentication.X509.ClientCAFile },
		"tlsPrivateKeyFile":      func(c *config) { c.TLSPrivateKeyFile = "" },
		"tlsMinVersion":          func(c *config) { c.TLSMinVersion = "1.3" },
		"tlsCipherSuites[0]":     func(c *config) { c.TLSCipherSuites = []string{"ROT13"} },
		"tlsCurvePreferences[0]": func(c *config) { c.TLSCurvePreferences = []int32{1} },
		"serverTLSBootstrap":     func(c *config) { c.ServerTLSBootstrap = true },
	} {
		r := newRig(t)
		spoil(r.options.Config)
		if _, err := server.New("node-1", r.pods, r.options); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("got %v, want an error that names %s", err, field)
		}
	}
}

func TestRunFailsWithoutItsPort(t *testing.T) {
	r := newRig(t)
	s, err := server.New("node-1", r.pods, r.options)
	check.Must(t, err)
	if err := s.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "can't listen") {
		t.Errorf("got %v", err)
	}
}
