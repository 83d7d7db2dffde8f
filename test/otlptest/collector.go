// Package otlptest is an OpenTelemetry collector for tests. It keeps the spans that it is
// sent by OTLP over gRPC.
package otlptest

import (
	"context"
	"encoding/hex"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A Span is one that has been received. Its IDs are in hexadecimal.
type Span struct {
	Name                  string
	TraceID, ID, ParentID string
	Duration              time.Duration
	Failed                bool
	Attributes, Resource  map[string]string
	// Text is all that was sent.
	Text string
}

// A Collector receives spans. It is safe for concurrent use.
type Collector struct {
	mu    sync.Mutex
	spans []Span
}

// Start serves on the listener until the test ends.
func Start(t testing.TB, listener net.Listener) *Collector {
	c := &Collector{}
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "opentelemetry.proto.collector.trace.v1.TraceService",
		Methods:     []grpc.MethodDesc{{MethodName: "Export", Handler: c.export}},
	}, nil)
	go func() { _ = server.Serve(listener) }() // It ends with Stop.
	t.Cleanup(server.Stop)
	return c
}

//nolint:revive // The signature is gRPC's.
func (c *Collector) export(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
	var request tracepb.TracesData
	if err := decode(&request); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, resource := range request.ResourceSpans {
		for _, scope := range resource.ScopeSpans {
			for _, span := range scope.Spans {
				c.spans = append(c.spans, Span{
					Name:       span.Name,
					TraceID:    hex.EncodeToString(span.TraceId),
					ID:         hex.EncodeToString(span.SpanId),
					ParentID:   hex.EncodeToString(span.ParentSpanId),
					Duration:   time.Duration(span.EndTimeUnixNano - span.StartTimeUnixNano),
					Failed:     span.GetStatus().GetCode() == tracepb.Status_STATUS_CODE_ERROR,
					Attributes: byKey(span.Attributes),
					Resource:   byKey(resource.GetResource().GetAttributes()),
					Text:       span.String(),
				})
			}
		}
	}
	return &emptypb.Empty{}, nil
}

// byKey has the attributes that are strings or integers.
func byKey(attributes []*commonpb.KeyValue) map[string]string {
	values := map[string]string{}
	for _, a := range attributes {
		switch value := a.GetValue().GetValue().(type) {
		case *commonpb.AnyValue_StringValue:
			values[a.Key] = value.StringValue
		case *commonpb.AnyValue_IntValue:
			values[a.Key] = fmt.Sprint(value.IntValue)
		}
	}
	return values
}

// Spans returns those that have come so far, in that order.
func (c *Collector) Spans() []Span {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans)
}

// Lineage returns a span's ancestors, as far as they have come, and then the span itself.
func (c *Collector) Lineage(span Span) []Span {
	all := c.Spans()
	parent := slices.IndexFunc(all, func(other Span) bool { return other.TraceID == span.TraceID && other.ID == span.ParentID })
	if parent < 0 {
		return []Span{span}
	}
	return append(c.Lineage(all[parent]), span)
}
