package prober_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/prober"
)

// patient is a request whose timeout suits a loaded machine.
func patient(handler v1.ProbeHandler) prober.Request {
	return prober.Request{Probe: &v1.Probe{ProbeHandler: handler, TimeoutSeconds: 60}, Container: &v1.Container{Name: "main"}, ID: id("a"), PodIP: loopback}
}

func portOf(l net.Listener) intstr.IntOrString { return intstr.FromInt(l.Addr().(*net.TCPAddr).Port) }

func listen(t testing.TB) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

func expect(t *testing.T, r prober.Request, options prober.Options, passed bool, message string) {
	t.Helper()
	got, err := prober.Check(t.Context(), r, options)
	if err != nil || got.Passed != passed || !strings.Contains(got.Message, message) || message == "" && got.Message != "" {
		t.Errorf("Check = %+.200v, %v; want passed=%v and %q", got, err, passed, message)
	}
}

func TestHTTPStatus(t *testing.T) {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		equal(t, "user agent", r.UserAgent(), "kube-probe/1.34")
		var code int
		_, _ = fmt.Sscanf(r.URL.Path, "/%d", &code)
		if code == http.StatusFound {
			w.Header().Set("Location", "http://elsewhere.invalid/")
		}
		w.WriteHeader(code)
		fmt.Fprint(w, "secret")
	}))
	defer server.Close()
	for path, want := range map[string]prober.Result{
		"/200": {Passed: true},
		"/299": {Passed: true},
		"/302": {Passed: true, Message: `Probe terminated redirects, Response body: secret`},
		"/399": {Passed: true, Message: `Probe terminated redirects, Response body: secret`},
		"/400": {Message: "HTTP probe failed with statuscode: 400"},
		"/503": {Message: "HTTP probe failed with statuscode: 503"},
	} {
		request := patient(v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: path, Port: portOf(server.Listener)}})
		got, err := prober.Check(t.Context(), request, prober.Options{Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
		}})
		equal(t, path+" error", err, nil)
		equal(t, path, got, want)
		equal(t, path+" requests", requests.Swap(0), 1)
	}
}

func TestTCP(t *testing.T) {
	l := listen(t)
	request := patient(v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromString("db")}})
	request.Container.Ports = []v1.ContainerPort{{Name: "db", ContainerPort: portOf(l).IntVal}}
	expect(t, request, prober.Options{}, true, "")

	conn, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := io.ReadAll(conn); err != nil {
		t.Errorf("the server saw %v, want a graceful close", err)
	}
}

func TestRefusalIsAFailureAndNotRetried(t *testing.T) {
	for name, handler := range networkHandlers() {
		t.Run(name, func(t *testing.T) {
			dialed := make(chan string, 100)
			request := patient(handler)
			request.PodIP = netip.MustParseAddr("fe80::1%eth0")
			expect(t, request, prober.Options{Dial: func(_ context.Context, _, address string) (net.Conn, error) {
				dialed <- address
				return nil, errors.New("connection refused")
			}}, false, "connection refused")
			equal(t, "dials", len(dialed), 1)
			equal(t, "address", <-dialed, "[fe80::1%eth0]:80")
		})
	}
}

func networkHandlers() map[string]v1.ProbeHandler {
	port := intstr.FromInt(80)
	return map[string]v1.ProbeHandler{
		"http":  {HTTPGet: &v1.HTTPGetAction{Port: port}},
		"https": {HTTPGet: &v1.HTTPGetAction{Port: port, Scheme: v1.URISchemeHTTPS}},
		"h2c":   {HTTPGet: &v1.HTTPGetAction{Port: port, Protocol: new(v1.HTTPProtocolHTTP2)}},
		"tcp":   {TCPSocket: &v1.TCPSocketAction{Port: port}},
		"grpc":  {GRPC: &v1.GRPCAction{Port: port.IntVal}},
	}
}

func TestProbeThatCannotBeMadeIsAnError(t *testing.T) {
	handlers := networkHandlers()
	handlers["no handler"] = v1.ProbeHandler{}
	handlers["no execer"] = v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}
	options := prober.Options{Dial: func(_ context.Context, _, address string) (net.Conn, error) {
		t.Errorf("dialed %q for a pod without an IP", address)
		return nil, net.ErrClosed
	}}
	for name, handler := range handlers {
		request := patient(handler)
		request.PodIP = netip.Addr{}
		if got, err := prober.Check(t.Context(), request, options); err == nil {
			t.Errorf("%s: got %+v, want an error", name, got)
		}
	}
	if _, err := prober.Check(t.Context(), prober.Request{}, options); err == nil {
		t.Error("an empty request was accepted")
	}
}

func TestGRPC(t *testing.T) {
	serve := func(register bool, options ...grpc.ServerOption) int32 {
		server, l := grpc.NewServer(options...), listen(t)
		if register {
			service := health.NewServer()
			service.SetServingStatus("db", healthpb.HealthCheckResponse_NOT_SERVING)
			healthpb.RegisterHealthServer(server, service)
		}
		go func() { _ = server.Serve(l) }()
		t.Cleanup(server.Stop)
		return portOf(l).IntVal
	}
	web := httptest.NewTLSServer(nil) // for its certificate
	web.Close()
	plain, secure := serve(true), serve(true, grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: web.TLS.Certificates})))
	for _, c := range []struct {
		action  v1.GRPCAction
		failure string
	}{
		{v1.GRPCAction{Port: plain}, ""},
		{v1.GRPCAction{Port: secure, Mode: new(v1.GRPCProbeModeTLS)}, ""},
		{v1.GRPCAction{Port: secure}, "Unavailable"},
		{v1.GRPCAction{Port: plain, Service: new("db")}, `service unhealthy (responded with "NOT_SERVING")`},
		{v1.GRPCAction{Port: plain, Service: new("unknown")}, "NotFound"},
		{v1.GRPCAction{Port: serve(false)}, "does not implement the grpc health protocol"},
	} {
		expect(t, patient(v1.ProbeHandler{GRPC: &c.action}), prober.Options{}, c.failure == "", c.failure)
	}
}

func TestExecExpandsLiteralVariables(t *testing.T) {
	env := []v1.EnvVar{{Name: "A", Value: "old"}, {Name: "A", Value: "a"}, {Name: "B", Value: "$(A)"}, {Name: "REF", ValueFrom: &v1.EnvVarSource{}}}
	unclosed := strings.Repeat("$(", 1<<20)
	for arg, want := range map[string]string{
		"$(A)-$(A)": "a-a", "$(B)": "$(A)", "<$(REF)>": "<>", "$(NONE)": "$(NONE)", "$()": "$()",
		"$$(A)": "$(A)", "$$$(A)": "$a", "$A $": "$A $", "$(A $$": "$(A $", "$($(A))": "$($(A))", unclosed: unclosed,
	} {
		request := patient(v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{arg}}})
		request.Container.Env = env
		expect(t, request, prober.Options{Execer: execFunc(func(_ context.Context, asked nodekit.ContainerID, command []string) (nodekit.ExecResult, error) {
			if asked != request.ID || len(command) != 1 || command[0] != want {
				t.Errorf("%.20q ran as %.20q in %v, want %.20q", arg, command, asked, want)
			}
			return nodekit.ExecResult{Output: []byte("of no interest")}, nil
		})}, true, "")
	}
}

func TestExecThatExpandsTooFarIsNeverRun(t *testing.T) {
	for name, command := range map[string][]string{
		"one argument": {strings.Repeat("$(MIB)", 9)},
		"in sum":       slices.Repeat([]string{"$(MIB)"}, 9),
	} {
		request := patient(v1.ProbeHandler{Exec: &v1.ExecAction{Command: command}})
		request.Container.Env = []v1.EnvVar{{Name: "MIB", Value: strings.Repeat("x", 1<<20)}}
		_, err := prober.Check(t.Context(), request, prober.Options{
			Execer: execFunc(func(context.Context, nodekit.ContainerID, []string) (nodekit.ExecResult, error) {
				return nodekit.ExecResult{}, nil
			}),
		})
		equal(t, name, fmt.Sprint(err), "exec.command expands to more than 8 MiB")
	}
}

func TestExecOutputIsClipped(t *testing.T) {
	got, err := prober.Check(t.Context(), patient(v1.ProbeHandler{Exec: &v1.ExecAction{}}), prober.Options{
		Execer: execFunc(func(context.Context, nodekit.ContainerID, []string) (nodekit.ExecResult, error) {
			return nodekit.ExecResult{ExitCode: 1, Output: []byte(strings.Repeat("€", 1<<20))}, nil
		}),
	})
	equal(t, "error", err, nil)
	equal(t, "result", got, prober.Result{Message: strings.Repeat("€", 10<<10/3) + "?"})
}

// pipeTo dials a server that reads an HTTP request, sends head, and then repeats
// tail at the given gap. With no tail it closes.
func pipeTo(head, tail string, gap time.Duration, dials, sent *atomic.Int64) prober.Options {
	return prober.Options{Dial: func(context.Context, string, string) (net.Conn, error) {
		dials.Add(1)
		client, server := net.Pipe()
		go func() {
			defer server.Close()
			_, err := http.ReadRequest(bufio.NewReader(server))
			for text := head; text != "" && err == nil; text = tail {
				var n int
				n, err = io.WriteString(server, text)
				sent.Add(int64(n))
				time.Sleep(gap)
			}
		}()
		return client, nil
	}}
}

func TestMisbehavingEndpointCostsOneTimeoutAndBoundedMemory(t *testing.T) {
	const ok = "HTTP/1.1 200 OK\r\n"
	lots := strings.Repeat("x", 1000)
	for name, c := range map[string]struct {
		head, tail string
		gap, took  time.Duration
		failure    string
	}{
		"hangs in the body": {ok + "\r\n", "x", time.Hour, 100 * ms, ""},
		"drips the header":  {ok, "x", s, time.Minute, "deadline exceeded"},
		"drips the body":    {ok + "\r\n", "x", s, 100 * ms, ""},
		"breaks the body":   {ok + "Content-Length: 9\r\n\r\nhalf", "", 0, 0, ""},
		"streams an error":  {"HTTP/1.1 500 No\r\n\r\n", "x", s, 100 * ms, "statuscode: 500"},
		"endless body":      {ok + "\r\n", lots, 0, 0, ""},
		"endless chunks":    {ok + "Transfer-Encoding: chunked\r\n\r\n", "3e8\r\n" + lots + "\r\n", 0, 0, ""},
		"endless line":      {"HTTP/1.1 200 ", lots, 0, 0, "header exceeds"},
		"endless header":    {ok, "X: " + lots + "\r\n", 0, 0, "header exceeds"},
		"endless hints":     {"HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 103 Early Hints\r\n\r\n", 0, 0, "header exceeds"},
		"not HTTP":          {"SSH-2.0\r\n", lots, 0, 0, "malformed HTTP"},
		"hangs up":          {"", "", 0, 0, "EOF"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var dials, sent atomic.Int64
				began := time.Now()
				expect(t, patient(networkHandlers()["http"]), pipeTo(c.head, c.tail, c.gap, &dials, &sent), c.failure == "", c.failure)
				equal(t, "time taken", time.Since(began), c.took)
				time.Sleep(2 * c.gap) // The server ends only if the connection was closed.
				equal(t, "dials", dials.Load(), 1)
				if limit := int64(256 << 10); sent.Load() > limit || c.failure == "" && sent.Load() > 16<<10 {
					t.Errorf("it read %d bytes", sent.Load())
				}
			})
		})
	}
}

func TestSilentEndpointCostsOneTimeout(t *testing.T) {
	for name, handler := range networkHandlers() {
		for _, accepts := range []bool{false, true} {
			if name == "tcp" && accepts {
				continue
			}
			t.Run(fmt.Sprint(name, " accepts=", accepts), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					request := patient(handler)
					request.Probe.TimeoutSeconds = 3
					began := time.Now()
					got, err := prober.Check(t.Context(), request, prober.Options{Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
						if !accepts {
							<-ctx.Done()
							return nil, ctx.Err()
						}
						client, server := net.Pipe()
						go func() { _, _ = io.Copy(io.Discard, server) }() // Ends only if the client closes.
						return client, nil
					}})
					if err != nil || got.Passed || time.Since(began) != 3*s {
						t.Errorf("got %+v, %v after %v; want a failure after 3s", got, err, time.Since(began))
					}
				})
			})
		}
	}
}

func TestGRPCTimeoutMayExceedTheLibrarysOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		expect(t, patient(networkHandlers()["grpc"]), prober.Options{Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}}, false, "did not complete within 1m0s")
		equal(t, "time taken", time.Since(began), time.Minute)
	})
}

func TestNodeWithoutSocketsIsNoVerdict(t *testing.T) {
	for name, handler := range networkHandlers() {
		_, err := prober.Check(t.Context(), patient(handler), prober.Options{Dial: func(context.Context, string, string) (net.Conn, error) {
			return nil, &net.OpError{Op: "dial", Err: syscall.EMFILE}
		}})
		if err == nil {
			t.Errorf("%s: it counts against the container", name)
		}
	}
}

func TestTimeoutThatTheRuntimeReportsLateIsTriedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		frozen := true
		execer := execFunc(func(context.Context, nodekit.ContainerID, []string) (nodekit.ExecResult, error) {
			if !frozen {
				return nodekit.ExecResult{}, nil
			}
			frozen = false
			time.Sleep(time.Hour)
			return nodekit.ExecResult{}, context.DeadlineExceeded
		})
		expect(t, patient(scripted("true", v1.Probe{}).ProbeHandler), prober.Options{Execer: execer}, true, "")
	})
}

func TestIgnoredExecTimeout(t *testing.T) {
	for takes, passes := range map[time.Duration]bool{90 * s: true, time.Hour: false} {
		synctest.Test(t, func(t *testing.T) {
			execer := execFunc(func(ctx context.Context, _ nodekit.ContainerID, _ []string) (nodekit.ExecResult, error) {
				select {
				case <-time.After(takes):
				case <-ctx.Done():
				}
				return nodekit.ExecResult{}, ctx.Err()
			})
			got, err := prober.Check(t.Context(), patient(scripted("slow", v1.Probe{}).ProbeHandler), prober.Options{Execer: execer, IgnoreExecTimeouts: true})
			if got.Passed != passes || (err == nil) != passes {
				t.Errorf("a command that takes %v gives %+v, %v", takes, got, err)
			}
		})
	}
}

func TestRedirectElsewhereRaisesAWarning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dials, sent atomic.Int64
		r := newRig(t, func(o *prober.Options) {
			o.Dial = pipeTo("HTTP/1.1 302 Found\r\nLocation: //other\r\n\r\n", "", 0, &dials, &sent).Dial
		})
		r.Update(running("a", v1.Container{StartupProbe: &v1.Probe{ProbeHandler: networkHandlers()["http"]}}))
		r.until(s)
		equal(t, "verdict", r.verdicts("a").Startup, nodekit.Passing)
		equal(t, "events", r.recorded(), []string{`spec.containers{main} Warning ProbeWarning: Startup probe warning: Probe terminated redirects, Response body: `})
	})
}

func TestCancelledCheckIsNoFailure(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	_, err := prober.Check(ctx, patient(networkHandlers()["tcp"]), prober.Options{Dial: func(context.Context, string, string) (net.Conn, error) {
		cancel()
		return nil, net.ErrClosed
	}})
	equal(t, "is context.Canceled", errors.Is(err, context.Canceled), true)
}
