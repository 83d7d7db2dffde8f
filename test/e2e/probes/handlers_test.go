//go:build e2e

package probes

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit/test/testbed"
)

// relay returns a container that passes a port of the pod on to a server in the test, for the
// protocols that busybox doesn't speak.
func relay(name string, port int, to net.Listener) v1.Container {
	server := to.Addr().(*net.TCPAddr)
	return testbed.Shell(name, fmt.Sprintf("nc -ll -p %d -e nc %s %d & %s", port, server.IP, server.Port, testbed.IdleScript))
}

// health serves the service "app" while the flag "well" is raised.
type health struct {
	healthpb.UnimplementedHealthServer
	board board
}

func (h health) Check(_ context.Context, r *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	if r.GetService() == "app" && h.board.raised("well") {
		return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, nil
	}
	return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_NOT_SERVING}, nil
}

func TestEveryHandlerDrivesReadiness(t *testing.T) {
	t.Parallel()
	node, b := testbed.SharedNode(t), newBoard(t)

	plain := testbed.Shell("http", "httpd -p 8080 -h /board; "+testbed.IdleScript)
	plain.Ports = []v1.ContainerPort{{Name: "web", ContainerPort: 8080}}
	plain.ReadinessProbe = probe(v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/well", Port: intstr.FromString("web")}}, 1)

	tlsServer := &httptest.Server{Listener: testbed.Listen(t), Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		got := strings.Join([]string{r.Host, r.RequestURI, r.Header.Get("X-Token"), r.Header.Get("Accept"), r.UserAgent()}, " ")
		if want := "site.test /ready?full=1 abc */* kube-probe/1.34"; got != want {
			t.Errorf("the request is %q, want %q", got, want)
		}
		if !b.raised("well") {
			http.Error(w, "secret", http.StatusServiceUnavailable)
		}
	})}}
	tlsServer.StartTLS()
	t.Cleanup(tlsServer.Close)
	secure := relay("https", 8443, tlsServer.Listener)
	secure.ReadinessProbe = probe(v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{
		Scheme: v1.URISchemeHTTPS, Path: "/ready?full=1", Port: intstr.FromInt(8443),
		HTTPHeaders: []v1.HTTPHeader{{Name: "Host", Value: "site.test"}, {Name: "X-Token", Value: "abc"}},
	}}, 1)

	tcp := testbed.Shell("tcp", `until [ -e /board/well ]; do sleep 0.2; done; httpd -f -p 5432 &
		while [ -e /board/well ]; do sleep 0.2; done; kill $!; `+testbed.IdleScript)
	tcp.ReadinessProbe = probe(v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(5432)}}, 1)

	grpcServer, listener := grpc.NewServer(), testbed.Listen(t)
	healthpb.RegisterHealthServer(grpcServer, health{board: b})
	go grpcServer.Serve(listener) //nolint:errcheck // It ends with the listener.
	t.Cleanup(grpcServer.Stop)
	rpc := relay("grpc", 9090, listener)
	rpc.ReadinessProbe = probe(v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: 9090, Service: new("app")}}, 1)

	command := testbed.Idle("exec")
	command.Env = []v1.EnvVar{{Name: "FLAG", Value: "/board/well"}}
	command.ReadinessProbe = probe(v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"ls", "$(FLAG)"}}}, 1)

	pod := node.CreatePod(t, b.mount(testbed.NewPod("handlers", plain, secure, tcp, rpc, command)))
	pod.WaitPhase(t, v1.PodRunning)
	for _, version := range pod.History(t) {
		if readyContainers(version) > 0 {
			t.Fatalf("before any probe could pass, the pod was %s", testbed.Summary(version))
		}
	}
	b.raise(t, "well")
	pod.WaitReady(t)
	b.lower(t, "well")
	last := pod.Wait(t, "unready in every container", func(p *v1.Pod) bool { return readyContainers(p) == 0 && !testbed.IsReady(p) })
	for _, status := range last.Status.ContainerStatuses {
		if restarted(status) || !running(status) {
			t.Errorf("readiness cost %s its life: %s", status.Name, testbed.Summary(last))
		}
	}
}

func readyContainers(pod *v1.Pod) (n int) {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Ready {
			n++
		}
	}
	return n
}

// Each probe has a pod of its own, because a pod's events share a rate limit.
func TestEventsSayWhy(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		handler v1.ProbeHandler
		want    string
		differs string
	}{
		"status": {
			handler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/missing", Port: intstr.FromString("http")}},
			want:    "Readiness probe failed: HTTP probe failed with statuscode: 404",
		},
		"output": {handler: shell("echo disk full; exit 1"), want: "Readiness probe failed: disk full"},
		"missing port": { // kubernetes#139283
			handler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("admin")}},
			want:    `no port named "admin"`,
			differs: "the kubelet reports that the name is not a number",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if c.differs != "" {
				testbed.DiffersFromKubelet(t, c.differs)
			}
			web := testbed.WebServer("web")
			web.ReadinessProbe = probe(c.handler, 1)
			pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("unwell", web))
			waitEvent(t, pod, "web", "Unhealthy", c.want)
		})
	}
}
