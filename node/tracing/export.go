package tracing

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
)

const (
	queueLength = 4096
	batchLength = 512
	// batchDelay is how long the first span of a batch waits for others.
	batchDelay    = time.Second
	exportTimeout = 10 * time.Second

	exportMethod = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
)

// queue is the [sdktrace.SpanProcessor] that holds ended spans for [Tracer.Run]. The SDK's
// own would start a goroutine when it is made, tick while idle, and log through a global.
type queue chan sdktrace.ReadOnlySpan

func (q queue) OnEnd(span sdktrace.ReadOnlySpan) {
	select {
	case q <- span:
	default:
	}
}

func (queue) OnStart(context.Context, sdktrace.ReadWriteSpan) {}
func (queue) ForceFlush(context.Context) error                { return nil }
func (queue) Shutdown(context.Context) error                  { return nil }

// awaitBatch returns when a batch is full or due. Once ctx has ended, it returns what is there.
func (q queue) awaitBatch(ctx context.Context) (batch []sdktrace.ReadOnlySpan) {
	var due <-chan time.Time
	for len(batch) < batchLength {
		select {
		case span := <-q:
			batch = append(batch, span)
			if due == nil {
				due = time.After(batchDelay)
			}
		case <-due:
			return batch
		case <-ctx.Done():
			if len(q) == 0 {
				return batch
			}
		}
	}
	return batch
}

// exporter calls the collector. OpenTelemetry's own would link grpc-gateway and more, for
// every node, whether or not it traces.
type exporter struct {
	conn *grpc.ClientConn
	// failing means that the last export failed, and that this has been logged.
	failing bool
}

// export drops a batch that the collector does not take.
func (e *exporter) export(ctx context.Context, batch []sdktrace.ReadOnlySpan) {
	if len(batch) == 0 {
		return
	}
	callCtx, cancel := context.WithTimeout(ctx, exportTimeout)
	defer cancel()
	// Waiting for a connection lets a batch outlast a collector's restart.
	err := e.conn.Invoke(callCtx, exportMethod, encodeSpans(batch), &emptypb.Empty{}, grpc.WaitForReady(true))
	if err != nil && !e.failing && ctx.Err() == nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Dropping traces until the collector takes them", "endpoint", e.conn.Target())
	}
	e.failing = err != nil
}
