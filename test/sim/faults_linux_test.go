package sim

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/internal/background"
)

// A fault is what befalls one call.
type fault string

const (
	noFault fault = ""
	// These leave the call without effect.
	failure  fault = "failure"
	nonsense fault = "a proxy's answer"
	hang     fault = "hang"
	death    fault = "death before the effect"
	// These come after it, or around it.
	delay      fault = "delay"
	lostAnswer fault = "lost answer"
	lateDeath  fault = "death after the effect"
)

var (
	errCutOff = errors.New("connection reset by peer")
	httpCodes = []int{400, 401, 403, 404, 409, 410, 413, 422, 429, 500, 502, 503, 504}
)

// draw returns one of the faults for a share of the calls, while the storm lasts.
func (w *world) draw(call string, faults ...fault) fault {
	if !w.stormy.Load() || w.intN(100) >= w.faultPercent {
		return noFault
	}
	f := faults[w.intN(len(faults))]
	// If the agent died as often as the rest, no wait of its own would ever run out.
	if (f == death || f == lateDeath) && w.intN(10) > 0 {
		f = lostAnswer
	}
	w.noteFault("%s: %s", call, f)
	return f
}

// apiConnection is one agent's way to the API server.
type apiConnection struct {
	*world
	life *life
}

func (c apiConnection) RoundTrip(request *http.Request) (*http.Response, error) {
	var body []byte
	if request.Body != nil {
		body = must(io.ReadAll(request.Body))
		request.Body.Close()
		c.checkDiscreet(string(body))
	}
	ctx, cancel := context.WithCancel(request.Context())
	stop := context.AfterFunc(c.life.connected, cancel)
	context.AfterFunc(ctx, func() { stop() })
	isWatch, k := request.URL.Query().Has("watch"), keyOf(request)
	if !isWatch {
		defer cancel()
	}

	if err := c.crossLink(ctx); err != nil {
		cancel()
		return nil, err
	}

	f := noFault
	if k.resource != "events" { // Nothing depends on them.
		f = c.draw(request.Method+" "+request.URL.RequestURI(), failure, failure, nonsense, hang, death, delay, lostAnswer, lateDeath)
	}
	var wait time.Duration
	switch f {
	case failure:
		cancel()
		code := httpCodes[c.intN(len(httpCodes))]
		return respondError(apierrors.NewGenericServerResponse(code, request.Method, schema.GroupResource{Resource: k.resource}, k.name, "made up", 0, false)), nil
	case nonsense:
		cancel()
		if c.intN(4) == 0 {
			return respond(http.StatusOK, "application/json", io.NopCloser(strings.NewReader("{}"))), nil
		}
		return respond(httpCodes[c.intN(len(httpCodes))], "text/plain", io.NopCloser(strings.NewReader("no route"))), nil
	case hang:
		wait = 24 * time.Hour
	case death:
		c.life.die()
	case delay:
		wait = time.Duration(c.intN(20_000)) * time.Millisecond
	default:
	}
	if request.Method == c.slowMethod && k.resource != "events" {
		wait += 12 * time.Second
	}
	if c.life.connected.Err() != nil || (wait > 0 && background.Sleep(ctx, wait) != nil) {
		cancel()
		return nil, errors.Join(errCutOff, request.Context().Err())
	}

	response := c.api.serve(ctx, request, body)
	if k == nodeKey && request.Method == http.MethodPatch {
		c.driver.checkHeldDisks()
	}
	if f == lateDeath {
		c.life.die()
	}
	if f == lostAnswer || f == lateDeath {
		cancel()
		return nil, errCutOff
	}
	if isWatch && c.stormy.Load() {
		time.AfterFunc(time.Duration(c.intN(600))*time.Second, cancel)
	}
	return response, nil
}

// spoilRuntime subjects every CRI call to faults.
func (w *world) spoilRuntime() {
	name := func(request proto.Message) string { return string(request.ProtoReflect().Descriptor().Name()) }
	anyError := func() error { return status.Error(codes.Code(1+w.intN(int(codes.Unauthenticated))), "made up") }
	critest.Before(w.cri, func(ctx context.Context, request proto.Message) error {
		switch w.draw(name(request), failure, failure, hang, delay, death) {
		case noFault:
			return nil
		case delay:
			return background.Sleep(ctx, time.Duration(w.intN(5_000))*time.Millisecond)
		case hang:
			_ = background.Sleep(ctx, 3*time.Minute)
		case death:
			w.life.Load().die()
		default:
		}
		return anyError()
	})
	critest.After(w.cri, func(_ context.Context, request proto.Message) error {
		if w.intN(2) == 0 {
			return nil
		}
		if start, ok := request.(*runtimeapi.StartContainerRequest); ok && w.intN(10) == 0 && w.stormy.Load() {
			return w.loseContainer(start.ContainerId)
		}
		switch w.draw(name(request), lostAnswer, lateDeath) {
		case noFault:
			return nil
		case lateDeath:
			w.life.Load().die()
		default:
		}
		return anyError()
	})
}

// loseContainer has the runtime forget a payment's container that has just begun to run.
func (w *world) loseContainer(id string) error {
	for _, c := range w.cri.Containers() {
		pod := c.Config.Labels["io.kubernetes.pod.name"]
		if c.Status.Id != id || w.workload(pod).kind != payment {
			continue
		}
		w.noteFault("the runtime loses a container of %s", pod)
		// This call may meet a fault too.
		_, _ = w.cri.Client().RuntimeService().RemoveContainer(context.Background(), &runtimeapi.RemoveContainerRequest{ContainerId: id})
		return status.Error(codes.Canceled, "context canceled")
	}
	return nil
}
