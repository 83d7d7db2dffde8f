package tracing

import (
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
)

// encodeSpans returns the request for a batch of one provider's spans. On the wire, a
// TracesData is an ExportTraceServiceRequest, whose own package links grpc-gateway.
func encodeSpans(batch []sdktrace.ReadOnlySpan) *tracepb.TracesData {
	all := &tracepb.ResourceSpans{Resource: &resourcepb.Resource{Attributes: encodeAttributes(batch[0].Resource().Attributes())}}
	scopes := map[string]*tracepb.ScopeSpans{}
	for _, span := range batch {
		scope := span.InstrumentationScope()
		group := scopes[scope.Name]
		if group == nil {
			group = &tracepb.ScopeSpans{Scope: &commonpb.InstrumentationScope{Name: validText(scope.Name), Version: validText(scope.Version)}}
			scopes[scope.Name] = group
			all.ScopeSpans = append(all.ScopeSpans, group)
		}
		group.Spans = append(group.Spans, encodeSpan(span))
	}
	return &tracepb.TracesData{ResourceSpans: []*tracepb.ResourceSpans{all}}
}

func encodeSpan(span sdktrace.ReadOnlySpan) *tracepb.Span {
	traceID, spanID := span.SpanContext().TraceID(), span.SpanContext().SpanID()
	encoded := &tracepb.Span{
		TraceId:           traceID[:],
		SpanId:            spanID[:],
		TraceState:        span.SpanContext().TraceState().String(),
		Name:              validText(span.Name()),
		Kind:              tracepb.Span_SpanKind(span.SpanKind()), // The numbers are the same.
		StartTimeUnixNano: uint64(span.StartTime().UnixNano()),
		EndTimeUnixNano:   uint64(span.EndTime().UnixNano()),
		Attributes:        encodeAttributes(span.Attributes()),
		Status:            &tracepb.Status{Code: statusCodes[span.Status().Code], Message: validText(span.Status().Description)},
	}
	if parentID := span.Parent().SpanID(); parentID.IsValid() {
		encoded.ParentSpanId = parentID[:]
	}
	// Only hooks' own spans have events and links.
	for _, event := range span.Events() {
		encoded.Events = append(encoded.Events, &tracepb.Span_Event{
			Name: validText(event.Name), TimeUnixNano: uint64(event.Time.UnixNano()), Attributes: encodeAttributes(event.Attributes),
		})
	}
	for _, link := range span.Links() {
		traceID, spanID := link.SpanContext.TraceID(), link.SpanContext.SpanID()
		encoded.Links = append(encoded.Links, &tracepb.Span_Link{TraceId: traceID[:], SpanId: spanID[:], Attributes: encodeAttributes(link.Attributes)})
	}
	return encoded
}

var statusCodes = map[codes.Code]tracepb.Status_StatusCode{
	codes.Ok:    tracepb.Status_STATUS_CODE_OK,
	codes.Error: tracepb.Status_STATUS_CODE_ERROR,
}

func encodeAttributes(attributes []attribute.KeyValue) (encoded []*commonpb.KeyValue) {
	for _, a := range attributes {
		encoded = append(encoded, &commonpb.KeyValue{Key: validText(string(a.Key)), Value: encodeValue(a.Value)})
	}
	return encoded
}

// encodeValue sends a list as its text.
func encodeValue(value attribute.Value) *commonpb.AnyValue {
	switch value.Type() {
	case attribute.BOOL:
		return &commonpb.AnyValue{Value: &commonpb.AnyValue_BoolValue{BoolValue: value.AsBool()}}
	case attribute.INT64:
		return &commonpb.AnyValue{Value: &commonpb.AnyValue_IntValue{IntValue: value.AsInt64()}}
	case attribute.FLOAT64:
		return &commonpb.AnyValue{Value: &commonpb.AnyValue_DoubleValue{DoubleValue: value.AsFloat64()}}
	default:
		return &commonpb.AnyValue{Value: &commonpb.AnyValue_StringValue{StringValue: validText(value.String())}}
	}
}

// validText keeps one bad byte from costing a whole batch: protobuf takes only UTF-8.
func validText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
