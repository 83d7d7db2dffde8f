package tracing_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/node/tracing"
	"github.com/nodekit/nodekit/test/otlptest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const always = 1_000_000

var web = nodekit.PodRef{UID: "1", Namespace: "ns", Name: "web"}

// rig is a running tracer, inside a synctest bubble. Nothing serves its listener yet.
type rig struct {
	*tracing.Tracer
	listener *bufconn.Listener
	stop     func()
}

func withRig(t *testing.T, rate int32, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{listener: bufconn.Listen(1 << 16)}
		dial := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return r.listener.DialContext(ctx) })
		var err error
		r.Tracer, err = tracing.New("node-1", tracing.Options{Endpoint: "passthrough:///collector", SamplingRatePerMillion: rate, DialOptions: []grpc.DialOption{dial}})
		check.Must(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan error)
		go func() { done <- r.Run(ctx) }()
		r.stop = sync.OnceFunc(func() {
			cancel()
			check.Must(t, <-done)
		})
		defer r.stop()
		test(t, r)
	})
}

// step runs a step of the pod that takes a second, in which a hook calls the runtime.
// It returns the traceparent that the runtime is sent.
func (r *rig) step(pod nodekit.PodRef, name string, err error) (traceparent string) {
	ctx := observe.For(context.Background(), pod, "")
	for _, op := range []nodekit.Operation{
		{Kind: nodekit.OperationStep, Name: name, Container: "main"},
		{Kind: nodekit.OperationHook, Name: "ConfigureContainer", Hook: "image"},
		{Kind: nodekit.OperationCRI, Name: "PullImage"},
	} {
		var end func(error)
		ctx, end = observe.Begin(ctx, r.Tracer, op)
		defer end(err)
	}
	time.Sleep(time.Second)
	sent, _ := metadata.FromOutgoingContext(ctx)
	return strings.Join(sent.Get("traceparent"), " ")
}

func named(c *otlptest.Collector, name string) (spans []otlptest.Span) {
	for _, span := range c.Spans() {
		if span.Name == name {
			spans = append(spans, span)
		}
	}
	return spans
}

func TestSpellOfWorkIsOneTrace(t *testing.T) {
	withRig(t, always, func(t *testing.T, r *rig) {
		collector := otlptest.Start(t, r.listener)
		traceparent := r.step(web, "Prepare", nil)
		r.step(nodekit.PodRef{UID: "2"}, "Prepare", nil)
		r.step(web, "StartContainer", nil)
		time.Sleep(time.Minute)
		r.step(web, "StopContainer", nil)
		r.stop() // The last spell is still open.

		var lineages []string
		pulls := named(collector, "runtime.v1.ImageService/PullImage")
		for _, pull := range pulls {
			lineage := collector.Lineage(pull)
			root := lineage[0]
			lineages = append(lineages, fmt.Sprint(root.Name, " of ", root.Attributes["k8s.pod.uid"], " for ", root.Duration, ": ", lineage[1].Name, ", ", lineage[2].Name))
		}
		check.Equal(t, "the pulls' ancestors", lineages, []string{
			"syncPod of 1 for 3s: Prepare, image/ConfigureContainer",
			"syncPod of 2 for 1s: Prepare, image/ConfigureContainer",
			"syncPod of 1 for 3s: StartContainer, image/ConfigureContainer",
			"syncPod of 1 for 1s: StopContainer, image/ConfigureContainer",
		})
		check.Equal(t, "traces", len(named(collector, "syncPod")), 3)
		check.Equal(t, "the traceparent", traceparent, "00-"+pulls[0].TraceID+"-"+pulls[0].ID+"-01")
		check.Equal(t, "the resource", pulls[0].Resource, map[string]string{"service.name": "kubelet", "host.name": "node-1"})
		check.Equal(t, "the attributes", pulls[0].Attributes, map[string]string{
			"k8s.namespace.name": "ns", "k8s.pod.name": "web", "k8s.pod.uid": "1", "k8s.container.name": "main", "nodekit.hook": "image",
			"rpc.system": "grpc", "rpc.service": "runtime.v1.ImageService", "rpc.method": "PullImage",
		})
	})
}

func TestPodThatIsNeverQuietHasSeveralTraces(t *testing.T) {
	withRig(t, always, func(t *testing.T, r *rig) {
		collector := otlptest.Start(t, r.listener)
		for range 11 * 60 / 4 {
			r.step(web, "Update", nil)
			time.Sleep(3 * time.Second)
		}
		check.Equal(t, "whole traces after eleven minutes", len(named(collector, "syncPod")), 2)
	})
}

func TestPartsWorkIsToldFromAStep(t *testing.T) {
	withRig(t, always, func(t *testing.T, r *rig) {
		collector := otlptest.Start(t, r.listener)
		for _, op := range []nodekit.Operation{
			{Kind: nodekit.OperationStep, Name: "Update"},
			{Kind: nodekit.OperationCgroup, Name: "Update"},
			{Kind: nodekit.OperationCSI, Name: "NodePublishVolume", Provider: "ebs"},
		} {
			_, end := observe.Begin(t.Context(), r.Tracer, op)
			end(nil)
		}
		r.stop()
		var got []string
		for _, span := range collector.Spans() {
			got = append(got, span.Name+" "+span.Attributes["nodekit.provider"])
		}
		check.Equal(t, "the spans", got, []string{"Update ", "Cgroup/Update ", "CSI/NodePublishVolume ebs"})
	})
}

func TestFailureIsKnownByItsKindAlone(t *testing.T) {
	secret := errors.New("hunter2")
	withRig(t, always, func(t *testing.T, r *rig) {
		collector := otlptest.Start(t, r.listener)
		failures := map[string]error{
			"Unknown":          secret,
			"NotFound":         fmt.Errorf("wrapped: %w", status.Error(codes.NotFound, secret.Error())),
			"DeadlineExceeded": errors.Join(secret, context.DeadlineExceeded),
			"ErrImagePull":     &nodekit.WaitError{Reason: "ErrImagePull", Err: secret},
			"OutOfcpu":         &nodekit.RefusalError{Reason: "OutOfcpu", Message: secret.Error()},
		}
		for kind, err := range failures {
			r.step(nodekit.PodRef{UID: "1", Name: "not UTF-8: \xff"}, kind, err)
		}
		r.stop()
		for kind := range failures {
			span := named(collector, kind)[0]
			check.Equal(t, "failed", span.Failed, true)
			check.Equal(t, "the type", span.Attributes["error.type"], kind)
		}
		check.Equal(t, "a secret is sent", strings.Contains(fmt.Sprint(collector.Spans()), secret.Error()), false)
	})
}

func TestAtRateZeroOnlySampledParentsCount(t *testing.T) {
	const traceID, parentID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
	withRig(t, 0, func(t *testing.T, r *rig) {
		collector := otlptest.Start(t, r.listener)
		check.Equal(t, "the runtime is told not to sample", strings.HasSuffix(r.step(web, "Prepare", nil), "-00"), true)

		mux := http.NewServeMux()
		mux.HandleFunc("POST /run/{pod}", func(w http.ResponseWriter, request *http.Request) {
			_, end := observe.Begin(request.Context(), r.Tracer, nodekit.Operation{Kind: nodekit.OperationCRI, Name: "ExecSync", Pod: web})
			end(nil)
			w.WriteHeader(http.StatusBadGateway)
		})
		for _, traceparent := range []string{"", "nonsense", "00-" + traceID + "-" + parentID + "-00", "00-" + traceID + "-" + parentID + "-01"} {
			request := httptest.NewRequest(http.MethodPost, "/run/hunter2?cmd=hunter2", nil)
			request.Header.Set("Traceparent", traceparent)
			r.Handler(mux).ServeHTTP(httptest.NewRecorder(), request)
		}
		r.stop()

		spans := collector.Spans()
		if len(spans) != 2 {
			t.Fatalf("got %v, want the last request and its call", spans)
		}
		call, request := spans[0], spans[1]
		check.Equal(t, "the request", []string{request.Name, request.TraceID, request.ParentID, request.ID}, []string{"/run/{pod}", traceID, parentID, call.ParentID})
		check.Equal(t, "its attributes", request.Attributes, map[string]string{
			"http.request.method": "POST", "http.route": "/run/{pod}", "http.response.status_code": "502",
		})
		check.Equal(t, "failed", request.Failed, true)
	})
}

func TestSilentCollectorHoldsUpNothing(t *testing.T) {
	const steps = 10_000 // far more than the queue takes
	flood := func(t *testing.T, r *rig) {
		start := time.Now()
		for range steps {
			_, end := observe.Begin(t.Context(), r.Tracer, nodekit.Operation{Kind: nodekit.OperationStep, Name: "Admit", Pod: web})
			end(nil)
		}
		check.Equal(t, "the time that steps waited", time.Since(start), 0)
	}
	withRig(t, always, func(t *testing.T, r *rig) {
		flood(t, r)
		start := time.Now()
		r.stop()
		check.Equal(t, "the time to stop", time.Since(start), 500*time.Millisecond)
	})
	withRig(t, always, func(t *testing.T, r *rig) {
		flood(t, r)
		time.Sleep(time.Hour)
		collector := otlptest.Start(t, r.listener)
		r.step(web, "Later", nil)
		time.Sleep(time.Minute)
		check.Equal(t, "spans once the collector is back", len(named(collector, "Later")), 1)
	})
}

func TestBadOptions(t *testing.T) {
	for _, rate := range []int32{-1, always + 1} {
		if _, err := tracing.New("node-1", tracing.Options{SamplingRatePerMillion: rate}); err == nil {
			t.Errorf("the rate %d is accepted", rate)
		}
	}
}
