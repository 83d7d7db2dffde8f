package tracing_test

import (
	"context"
	"fmt"
	"log"

	"go.opentelemetry.io/otel/trace"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/tracing"
)

// On a node, the tracer is the Observer of package pod/lifecycle, which calls Begin and End.
// Its Run sends the spans to the collector.
func Example() {
	tracer, err := tracing.New("worker-1", tracing.Options{SamplingRatePerMillion: 1_000_000})
	if err != nil {
		log.Fatal(err)
	}
	op := nodekit.Operation{Kind: nodekit.OperationHook, Hook: "gpu", Name: "PreparePod"}
	ctx := tracer.Begin(context.Background(), op)
	defer tracer.End(ctx, op, nodekit.OperationResult{})

	// The hook adds a span of its own.
	parent := trace.SpanFromContext(ctx)
	_, span := parent.TracerProvider().Tracer("example.com/gpu").Start(ctx, "reset")
	defer span.End()
	fmt.Println("in the same trace:", span.IsRecording() && span.SpanContext().TraceID() == parent.SpanContext().TraceID())
	// Output: in the same trace: true
}
