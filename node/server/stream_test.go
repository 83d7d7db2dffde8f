package server_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var spdy = []string{"Connection: Upgrade", "Upgrade: SPDY/3.1"}

// streamRig has the static pod ns/web, whose UID is "own" and whose mirror's is "mirror".
type streamRig struct {
	*rig
	runtime            *critest.Runtime
	sandbox, container string
}

func newStreamRig(t *testing.T, streaming http.HandlerFunc) streamRig {
	backend := httptest.NewServer(streaming)
	t.Cleanup(backend.Close)
	r := streamRig{rig: newRig(t), runtime: critest.Start(critest.Options{Images: []string{"busybox"}, StreamingURL: backend.URL})}
	t.Cleanup(r.runtime.Close)
	r.sandbox = r.runtime.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "ns", Name: "web", Uid: "own"}, Labels: map[string]string{"io.kubernetes.pod.uid": "own"},
	}, runtimeapi.PodSandboxState_SANDBOX_READY)
	for attempt, state := range []runtimeapi.ContainerState{runtimeapi.ContainerState_CONTAINER_EXITED, runtimeapi.ContainerState_CONTAINER_RUNNING} {
		r.container = r.runtime.AddContainer(r.sandbox, &runtimeapi.ContainerConfig{
			Metadata: &runtimeapi.ContainerMetadata{Name: "main", Attempt: uint32(attempt)}, Image: &runtimeapi.ImageSpec{Image: "busybox"},
			Labels: map[string]string{"io.kubernetes.pod.uid": "own", "io.kubernetes.container.name": "main"},
		}, state)
	}
	r.addPod(nodekit.SourceFile, "web", "own", v1.ContainerStatus{Name: "main"})
	r.pods.SetMirror("own", &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "mirror"}})
	r.options.CRI = r.runtime.Client()
	r.start()
	return r
}

// echo accepts any upgrade, and sends back what it gets.
func echo(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Authorization") != "" {
		http.Error(w, "the runtime was shown a token", http.StatusTeapot)
		return
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+r.Header.Get("Upgrade")+"\r\n\r\n")
	_, _ = io.Copy(conn, buffered)
}

// open returns a stream that has been shown to carry data both ways.
func (r streamRig) open(route string, headers ...string) io.Reader {
	r.t.Helper()
	response, err := r.client(nil).Do(r.request(admin, route, headers...))
	check.Must(r.t, err)
	r.t.Cleanup(func() { response.Body.Close() })
	stream, ok := response.Body.(io.ReadWriter)
	if !ok {
		r.t.Fatalf("%s: %s", route, response.Status)
	}
	_, err = io.WriteString(stream, "ping")
	check.Must(r.t, err)
	if back, err := io.ReadAll(io.LimitReader(stream, 4)); string(back) != "ping" {
		r.t.Errorf("%s: got %q, %v back", route, back, err)
	}
	return stream
}

func capture[R proto.Message](runtime *critest.Runtime, requests chan<- proto.Message) {
	critest.Before(runtime, func(_ context.Context, request R) error {
		requests <- request
		return nil
	})
}

func TestStreamsReachTheRuntime(t *testing.T) {
	r := newStreamRig(t, echo)
	requests := make(chan proto.Message, 1)
	capture[*runtimeapi.ExecRequest](r.runtime, requests)
	capture[*runtimeapi.AttachRequest](r.runtime, requests)
	capture[*runtimeapi.PortForwardRequest](r.runtime, requests)
	id := r.container
	for path, want := range map[string]proto.Message{
		"/exec/ns/web/main?command=echo&command=a+%26b&input=1&error=1": &runtimeapi.ExecRequest{ContainerId: id, Cmd: []string{"echo", "a &b"}, Stdin: true, Stderr: true},
		"/exec/ns/web/mirror/main?command=sh&output=1&error=1&tty=1":    &runtimeapi.ExecRequest{ContainerId: id, Cmd: []string{"sh"}, Stdout: true, Tty: true},
		"/attach/ns/web/own/main?output=1&tty=1":                        &runtimeapi.AttachRequest{ContainerId: id, Stdout: true},
		"/portForward/ns/web":                                           &runtimeapi.PortForwardRequest{PodSandboxId: r.sandbox},
		"/portForward/ns/web/own?port=80,443&port=8080":                 &runtimeapi.PortForwardRequest{PodSandboxId: r.sandbox, Port: []int32{80, 443, 8080}},
	} {
		for method, protocol := range map[string]string{"GET": "websocket", "POST": "SPDY/3.1"} {
			r.open(method+" "+path, "Connection: Upgrade", "Upgrade: "+protocol)
			if diff := cmp.Diff(want, <-requests, protocmp.Transform()); diff != "" {
				t.Errorf("%s %s (-want +got):\n%s", method, path, diff)
			}
		}
	}
}

func TestBadStreamRequests(t *testing.T) {
	r := newStreamRig(t, echo)
	r.expect(admin, "POST /exec/ns/web/main?command=sh&output=1", 400, "Upgrade request required")
	r.expect(admin, "POST /exec/ns/web/main?command=sh", 400, "at least 1 of stdin, stdout, stderr", spdy...)
	r.expect(admin, "POST /exec/ns/web/main?output=1", 400, "command", spdy...)
	r.expect(admin, "POST /exec/ns/web/other?command=sh&output=1", 404, `container not found ("other")`, spdy...)
	r.expect(admin, "POST /exec/ns/web/stale/main?command=sh&output=1", 404, "does not exist", spdy...)
	r.expect(admin, "POST /portForward/ns/web?port=65536", 400, "65536", spdy...)
	check.Must(t, r.runtime.KillSandbox(r.sandbox))
	r.expect(admin, "POST /portForward/ns/web", 400, "is not running", spdy...)
}

func TestRuntimeThatDoesNotUpgrade(t *testing.T) {
	r := newStreamRig(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/attach") {
			http.Error(w, "no such protocol", http.StatusForbidden)
		}
	})
	r.expect(admin, "POST /attach/ns/web/main?output=1", http.StatusForbidden, "no such protocol", spdy...)
	r.expect(admin, "POST /portForward/ns/web", http.StatusBadGateway, "answered 200 to an upgrade", spdy...)
}

func TestStoppingCutsStreams(t *testing.T) {
	r := newStreamRig(t, echo)
	stream := r.open("POST /portForward/ns/web", spdy...)
	r.stop()
	if n, err := stream.Read(make([]byte, 1)); err == nil {
		t.Errorf("read %d bytes after Run returned", n)
	}
}
