package server_test

import (
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

type fakeLog struct {
	blocked   atomic.Bool
	verbosity atomic.Int64
}

func (l *fakeLog) SetVerbosity(level int) { l.verbosity.Store(int64(level)) }

func (l *fakeLog) Healthy() error {
	if l.blocked.Load() {
		return errors.New("logging blocked")
	}
	return nil
}

func TestHealthChecks(t *testing.T) {
	r, log := newRig(t), &fakeLog{}
	r.options.Log = log
	r.start(func(s *server.Server) { s.AddHealthCheck("vendor", func() error { return nil }) })
	answers := func(token, route string, code int, want string) {
		t.Helper()
		check.Equal(t, route, r.expect(token, "GET "+route, code, ""), want)
	}
	answers(admin, "/healthz", 200, "ok")
	answers(admin, "/healthz?verbose", 200, "[+]ping ok\n[+]log ok\n[+]syncloop ok\n[+]vendor ok\nhealthz check passed\n")

	log.blocked.Store(true)
	answers(admin, "/healthz", 500, "[+]ping ok\n[-]log failed: reason withheld\n[+]syncloop ok\n[+]vendor ok\nhealthz check failed\n")
	answers(admin, "/healthz?verbose&exclude=log&exclude=b%0A&exclude=a", 200, "[+]ping ok\n[+]log excluded: ok\n[+]syncloop ok\n[+]vendor ok\n"+
		`warn: some health checks cannot be excluded: no matches for "a","b\n"`+"\nhealthz check passed\n")
	answers(admin, "/healthz/vendor", 200, "ok")
	answers(admin, "/healthz/absent", 404, "404 page not found\n")
	answers(admin, "/healthz/log", 500, "internal server error: logging blocked\n")
	answers("", "http://"+healthzAddress+"/healthz/log", 500, "internal server error: reason withheld\n")
	answers("", "http://"+healthzAddress+"/healthz/vendor", 200, "ok")

	slis := r.expect(admin, "GET /metrics/slis", 200, "process_start_time_seconds 1")
	for _, sample := range []string{
		`kubernetes_healthcheck{name="log",type="healthz"} 0`,
		`kubernetes_healthcheck{name="vendor",type="healthz"} 1`,
		`kubernetes_healthchecks_total{name="log",status="success",type="healthz"} 2`,
		`kubernetes_healthchecks_total{name="log",status="error",type="healthz"} 1`,
		`kubernetes_healthchecks_total{name="vendor",status="success",type="healthz"} 4`,
	} {
		check.Contains(t, "/metrics/slis", slis, sample+"\n")
	}
}

func TestHealthIsAnsweredWhileTheLogIsBlocked(t *testing.T) {
	r, log := newRig(t), &fakeLog{}
	log.blocked.Store(true)
	entries := make(chan string)
	logger := funcr.New(func(_, entry string) { entries <- entry }, funcr.Options{})
	r.options.Log = log
	r.options.Middleware = func(routes http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			routes.ServeHTTP(w, request.WithContext(logr.NewContext(request.Context(), logger)))
		})
	}
	r.start()
	// A second entry would stay blocked, and be found as a leak.
	r.expect(admin, "GET /healthz", 500, "[-]log failed")
	r.expect(admin, "GET /healthz", 500, "[-]log failed")
	check.Contains(t, "the entry", <-entries, "logging blocked")
}

func TestBadHealthCheckNamesPanic(t *testing.T) {
	s, err := server.New("node-1", store.New(), newRig(t).options)
	check.Must(t, err)
	for _, name := range []string{"", "ping", "a/b", "{any}", "two\nlines"} {
		func() {
			defer func() { check.Equal(t, "a panic for "+name, recover() != nil, true) }()
			s.AddHealthCheck(name, func() error { return nil })
		}()
	}
}

func TestStatusAndFlagPages(t *testing.T) {
	r := newRig(t).start()
	for _, route := range []string{"GET /statusz", "GET /flagz", "PUT /debug/flags/v"} {
		r.expect(admin, route, 404, "")
	}
	r.stop()

	r.options.Version, r.options.Flags = "v1.34.3+vendor", map[string]string{"v": "2", "root-dir": "/a\nv=9"}
	r.start()
	r.expect(admin, "GET /statusz", 200, "\nBinary version: 1.34.3+vendor\nEmulation version: 1.34\n")
	r.expect(admin, "GET /flagz", 200, "only.\n\n"+`root-dir="/a\nv=9"`+"\nv=2\n", "Accept: application/json, */*")
	r.expect(admin, "GET /flagz", 406, "must be: text/plain", "Accept: application/json")
}

func TestVerbosityIsSetLive(t *testing.T) {
	r, log := newRig(t), &fakeLog{}
	r.options.Log = log
	put := func(body string) (int, string) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "https://"+httpsAddress+"/debug/flags/v", strings.NewReader(body))
		check.Must(t, err)
		request.Header.Set("Authorization", "Bearer "+admin)
		return r.send(r.client(nil), request)
	}
	r.start()
	_, answer := put("4\r\n")
	check.Equal(t, "the answer", answer, "successfully set klog.logging.verbosity to 4\n")
	for _, bad := range []string{"", "-1", "loud", "2147483648", strings.Repeat("0", 100)} {
		code, _ := put(bad)
		check.Equal(t, "the status for "+bad, code, 400)
	}
	r.expect(admin, "GET /debug/flags/v", 406, "unsupported http method")
	r.stop()

	r.options.Config.EnableDebugFlagsHandler = new(false)
	r.start()
	code, _ := put("5")
	check.Equal(t, "the status when it is turned off", code, 405)
	check.Equal(t, "the verbosity", log.verbosity.Load(), 4)
}
