package server_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// fakeRuntime answers with what it was asked, or with err.
type fakeRuntime struct{ err error }

func (f fakeRuntime) RunningPods(context.Context) ([]v1.Pod, error) { return nil, f.err }

func (f fakeRuntime) CheckpointContainer(_ context.Context, pod nodekit.PodRef, container string, timeout time.Duration) (string, error) {
	return fmt.Sprintf(`/"%s/%s/%v`, pod.UID, container, timeout), f.err
}

func (f fakeRuntime) exec(_ context.Context, request nodekit.StreamRequest, streams nodekit.Streams) (int32, error) {
	fmt.Fprint(streams.Stderr, "stderr")
	fmt.Fprintf(streams.Stdout, "%s/%s %q ", request.Pod.UID, request.Container, request.Command)
	return 0, f.err
}

// withRuntime gives the server all that its debugging routes need, and the pod ns/web.
func (r *rig) withRuntime(runtime fakeRuntime) *rig {
	r.options.Exec, r.options.RunningPods, r.options.Checkpointer = runtime.exec, runtime, runtime
	r.options.NodeLogDir = r.t.TempDir()
	r.addPod(nodekit.SourceAPI, "web", "1", running("main", "a"))
	return r
}

func TestRoutesOfTheRuntime(t *testing.T) {
	r := newRig(t).withRuntime(fakeRuntime{}).start()
	r.expect(admin, "POST /run/ns/web/main?cmd=echo+$(id)%3B+x", 200, `1/main ["echo" "$(id);" "x"] stderr`)
	r.expect(admin, "POST /run/ns/web/stale/main?cmd=id", 404, "pod does not exist")
	r.expect(admin, "GET /runningpods", 200, `"items":[]`)
	r.expect(admin, "POST /checkpoint/ns/web/main", 200, `{"items":["/\"1/main/0s"]}`)
	r.expect(admin, "POST /checkpoint/ns/web/main?timeout=x&timeout=300", 200, "/5m0s")
	r.expect(admin, "POST /checkpoint/ns/web/main?timeout=-1", 404, "cannot parse")
	r.expect(admin, "POST /checkpoint/ns/web/main?timeout=9223372036854775807", 404, "cannot parse")
	r.expect(admin, "POST /checkpoint/ns/web/..%2Fmain", 404, "container ../main does not exist")

	r = newRig(t).withRuntime(fakeRuntime{errors.New("down")}).start()
	for _, route := range []string{"POST /run/ns/web/main?cmd=id", "GET /runningpods/", "POST /checkpoint/ns/web/main"} {
		r.expect(admin, route, 500, "down")
	}

	r = newRig(t).start()
	for _, route := range []string{"POST /run/ns/web/main?cmd=id", "GET /runningpods/", "POST /checkpoint/ns/web/main", "GET /logs/"} {
		r.expect(admin, route, 404, "404 page not found")
	}
}

func TestRunKeepsOnlySoMuchOutput(t *testing.T) {
	r := newRig(t).withRuntime(fakeRuntime{})
	r.options.Exec = func(_ context.Context, _ nodekit.StreamRequest, streams nodekit.Streams) (int32, error) {
		_, err := io.WriteString(streams.Stdout, strings.Repeat("x", 16<<20+1))
		return 0, err
	}
	check.Equal(t, "bytes", len(r.start().expect(admin, "POST /run/ns/web/main?cmd=yes", 200, "x")), 16<<20)
}

func answerWith(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) }
}

func TestAddedRoutesReplaceTheDebuggingOnes(t *testing.T) {
	for _, debugging := range []bool{true, false} {
		r := newRig(t).withRuntime(fakeRuntime{})
		r.options.Config.EnableDebuggingHandlers = &debugging
		r.start(func(s *server.Server) {
			s.Handle("/logs/", answerWith("own logs"))
			s.Handle("POST /checkpoint/{a}/{b}/{c}", answerWith("own checkpoint"))
		})
		r.expect(admin, "GET /logs/syslog", 200, "own logs")
		r.expect(admin, "POST /checkpoint/ns/web/main", 200, "own checkpoint")
	}
}

func TestReadOnlyPortServesNothingThatIsAdded(t *testing.T) {
	r := newRig(t).withRuntime(fakeRuntime{})
	r.options.Config.ReadOnlyPort = 10255
	r.options.Config.EnableServer = new(false)
	r.options.Log, r.options.Version, r.options.Flags = &fakeLog{}, "v1.34.3", map[string]string{}
	r.start(func(s *server.Server) {
		s.Register("/metrics/vendor")
		s.Handle("/stats/summary", answerWith("summary"))
		s.Handle("/stats/vendor", answerWith("private"))
		s.Handle("/", answerWith("private"))
	})
	const plain = "http://" + readOnlyAddress
	r.expect("", "GET "+plain+"/pods", 200, `"name":"web"`)
	r.expect("", "GET "+plain+"/stats/summary", 200, "summary")
	r.expect("", "GET "+plain+"/metrics/slis", 200, "process_start_time_seconds")
	for _, path := range []string{
		"/statusz", "/flagz", "/debug/flags/v",
		"/", "/configz", "/metrics/vendor", "/metrics/probes", "/stats/vendor", "/pods/../configz", "/checkpoint/ns/web/main",
	} {
		r.expect("", "GET "+plain+path, 404, "404 page not found")
	}
	r.expect("", "PUT "+plain+"/pods", 405, "")
	r.expect("", "POST "+plain+"/run/ns/web/main?cmd=id", 405, "Debug endpoints are disabled.")
}
