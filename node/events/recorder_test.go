package events

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/nodekit/nodekit"
)

var _ nodekit.EventRecorder = (*Recorder)(nil)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// server echoes new events, and notes each request.
type server struct {
	hang     bool
	mu       sync.Mutex
	requests []string
	created  []byte
}

func (s *server) RoundTrip(req *http.Request) (*http.Response, error) {
	body, _ := io.ReadAll(req.Body)
	if s.hang {
		<-req.Context().Done()
		return nil, req.Context().Err()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests = append(s.requests, fmt.Sprintf("%s %s %s", req.Method, req.URL.Path, body))
	if req.Method == http.MethodPost {
		s.created = body
	}
	return &http.Response{
		StatusCode: http.StatusOK,
		Header:     http.Header{"Content-Type": {"application/json"}},
		Body:       io.NopCloser(bytes.NewReader(s.created)),
	}, nil
}

func (s *server) seen() []string {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.requests
}

func (s *server) config() *rest.Config {
	return &rest.Config{Host: "api.test", Transport: s, QPS: 1, Burst: 1, ContentConfig: rest.ContentConfig{ContentType: "application/json"}}
}

func (s *server) recorder(t *testing.T, opts Options) *Recorder {
	t.Helper()
	opts.API = s.config()
	r, err := New("node-1", opts)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// run runs r until the test ends. The bubble then fails if a goroutine is left.
func run(ctx context.Context, t *testing.T, r *Recorder) {
	go func() {
		if err := r.Run(ctx); err != nil {
			t.Error(err)
		}
	}()
	synctest.Wait()
}

func container(pod string) *v1.ObjectReference {
	return &v1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: "web", Name: pod, UID: "uid", FieldPath: "spec.containers{main}"}
}

func TestEventsReachTheServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		r := s.recorder(t, Options{})
		r.Event(container("a"), v1.EventTypeWarning, "Failed", "100%s full") // before Run
		run(t.Context(), t, r)
		r.Event(container("a"), v1.EventTypeWarning, "Failed", "100%s full")

		requests := s.seen()
		if len(requests) != 2 {
			t.Fatalf("got %q, want two requests", requests)
		}
		for i, parts := range [][]string{
			{"POST /api/v1/namespaces/web/events ", `"source":{"component":"kubelet","host":"node-1"}`, `"fieldPath":"spec.containers{main}"`, `"100%s full"`},
			{"PATCH /api/v1/namespaces/web/events/a.", `"count":2`},
		} {
			for _, part := range parts {
				if !strings.Contains(requests[i], part) {
					t.Errorf("%s lacks %s", requests[i], part)
				}
			}
		}
	})
}

func TestRateLimit(t *testing.T) {
	for opts, want := range map[Options]int{{}: 200, {QPS: 10, Burst: 5}: 25} {
		synctest.Test(t, func(t *testing.T) {
			s := new(server)
			r := s.recorder(t, opts)
			run(t.Context(), t, r)
			for i := range 200 {
				r.Event(container(fmt.Sprint("pod", i)), v1.EventTypeNormal, "Started", "")
			}
			time.Sleep(2050 * time.Millisecond)
			if got := len(s.seen()); got != want {
				t.Errorf("%+v: %d requests in two seconds, want %d", opts, got, want)
			}
		})
	}
}

// The config's limiter is the one that statuses wait for.
func TestEventsTakeNothingFromASharedRateLimiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, shared := new(server), flowcontrol.NewTokenBucketRateLimiter(1, 1)
		config := s.config()
		config.RateLimiter = shared
		r, err := New("node-1", Options{API: config})
		if err != nil {
			t.Fatal(err)
		}
		run(t.Context(), t, r)
		r.Event(container("a"), v1.EventTypeNormal, "Started", "")
		if got := len(s.seen()); got != 1 {
			t.Errorf("%d requests, want 1", got)
		}
		if !shared.TryAccept() {
			t.Error("the event has used the limiter's only token")
		}
	})
}

func TestHungServerBlocksNeitherEventNorShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := (&server{hang: true}).recorder(t, Options{})
		flood := func() {
			for range 5 * queueLength {
				r.Event(container("a"), v1.EventTypeNormal, "Started", "")
			}
		}
		flood()
		run(t.Context(), t, r)
		flood()
	})
}

func TestStandaloneLogsWarnings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lines []string
		log := funcr.New(func(_, line string) { lines = append(lines, line) }, funcr.Options{})
		r, err := New("node-1", Options{})
		if err != nil {
			t.Fatal(err)
		}
		r.Event(container("a"), v1.EventTypeNormal, "Started", "routine")
		r.Event(container("a"), v1.EventTypeWarning, "BackOff", "two\nlines")
		run(logr.NewContext(t.Context(), log), t, r)
		want := []string{`"level"=0 "msg"="Event" "kind"="Pod" "object"="web/a" "fieldPath"="spec.containers{main}" "type"="Warning" "reason"="BackOff" "message"="two\nlines"`}
		if diff := cmp.Diff(want, lines); diff != "" {
			t.Error(diff)
		}
	})
}

func TestFloodDropsNoOOMKill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		r := s.recorder(t, Options{})
		run(t.Context(), t, r)
		for i := range 40 {
			r.Event(container("a"), v1.EventTypeWarning, "BackOff", "again")
			r.Event(container("a"), v1.EventTypeWarning, "ProcessOOMKilled", fmt.Sprint(i+1, " so far"))
		}
		requests := s.seen()
		if len(requests) != 25+40 || !strings.Contains(requests[len(requests)-1], "40 so far") {
			t.Errorf("got %d requests, the last %s", len(requests), requests[len(requests)-1])
		}
	})
}
