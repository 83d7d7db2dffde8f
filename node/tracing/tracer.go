package tracing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	scopeName = "github.com/nodekit/nodekit/node/tracing"
	million   = 1_000_000
	// maxValueLength bounds what one pod's names can add to a batch.
	maxValueLength = 512
	// flushTimeout is how long a stopping tracer waits for the collector.
	flushTimeout = 500 * time.Millisecond
)

// Options configure a [Tracer]. The zero value works.
type Options struct {
	// Endpoint is the collector's gRPC target. The default is localhost:4317.
	Endpoint string
	// SamplingRatePerMillion is the share of new traces that are recorded. A request that
	// has a parent is recorded if the parent is, even at a rate of zero.
	SamplingRatePerMillion int32
	// DialOptions follow the tracer's own. They may add TLS, say.
	DialOptions []grpc.DialOption
}

// A Tracer turns operations and requests into spans. It is safe for concurrent use.
type Tracer struct {
	opts   Options
	tracer trace.Tracer
	spells spells
	queue  queue
}

// New returns a tracer. It connects to nothing: spans wait for [Tracer.Run].
func New(nodeName string, opts Options) (*Tracer, error) {
	if nodeName == "" {
		return nil, errors.New("tracing: a node name is required")
	}
	if rate := opts.SamplingRatePerMillion; rate < 0 || rate > million {
		return nil, fmt.Errorf("tracing: SamplingRatePerMillion must be from 0 to %d, not %d", million, rate)
	}
	opts.Endpoint = cmp.Or(opts.Endpoint, "localhost:4317")

	t := &Tracer{opts: opts, queue: make(queue, queueLength)}
	limits := sdktrace.NewSpanLimits()
	limits.AttributeValueLengthLimit = maxValueLength
	t.tracer = sdktrace.NewTracerProvider(
		sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.TraceIDRatioBased(float64(opts.SamplingRatePerMillion)/million))),
		sdktrace.WithResource(resource.NewSchemaless(attribute.String("service.name", "kubelet"), attribute.String("host.name", nodeName))),
		sdktrace.WithRawSpanLimits(limits),
		sdktrace.WithSpanProcessor(t.queue),
	).Tracer(scopeName)
	t.spells.init(t.tracer)
	return t, nil
}

// Run sends spans until ctx ends. It then gives the last ones half a second, and returns
// nil. It fails only if the endpoint is malformed. Call it once.
func (t *Tracer) Run(ctx context.Context) error {
	reconnect := backoff.DefaultConfig
	reconnect.MaxDelay = exportTimeout
	conn, err := grpc.NewClient(t.opts.Endpoint, append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: exportTimeout}),
		grpc.WithDisableServiceConfig(),
	}, t.opts.DialOptions...)...)
	if err != nil {
		return fmt.Errorf("tracing: endpoint %q: %w", t.opts.Endpoint, err)
	}
	defer conn.Close()

	// Exports outlast ctx, so that a collector that works gets everything.
	exportCtx, stopExports := context.WithCancel(context.WithoutCancel(ctx))
	defer stopExports()
	context.AfterFunc(ctx, func() { time.AfterFunc(flushTimeout, stopExports) })

	collector := exporter{conn: conn}
	for ctx.Err() == nil {
		collector.export(exportCtx, t.queue.awaitBatch(ctx))
	}
	t.spells.endAll()
	for len(t.queue) > 0 && exportCtx.Err() == nil {
		collector.export(exportCtx, t.queue.awaitBatch(ctx))
	}
	return nil
}
