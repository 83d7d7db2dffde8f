package tracing

import (
	"context"
	"errors"
	"path"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/nodekit/nodekit"
)

// spellKey is the context key of the *spell that an operation holds open. That is nil
// for an operation that is part of another.
type spellKey struct{}

// Begin implements [nodekit.Observer].
func (t *Tracer) Begin(ctx context.Context, op nodekit.Operation) context.Context {
	var held *spell
	if op.Pod.UID != "" && !trace.SpanContextFromContext(ctx).IsValid() {
		held = t.spells.enter(op.Pod)
		ctx = trace.ContextWithSpan(ctx, held.root)
	}
	ctx = context.WithValue(ctx, spellKey{}, held)

	ctx, span := t.tracer.Start(ctx, spanName(op), trace.WithSpanKind(spanKind(op)))
	if span.IsRecording() {
		span.SetAttributes(attributesOf(op)...)
	}
	if op.Kind == nodekit.OperationCRI {
		return withTraceparent(ctx)
	}
	return ctx
}

// End implements [nodekit.Observer].
func (t *Tracer) End(ctx context.Context, _ nodekit.Operation, result nodekit.OperationResult) {
	span := trace.SpanFromContext(ctx)
	if result.Err != nil {
		describeFailure(span, result.Err)
	}
	span.End()
	if held, _ := ctx.Value(spellKey{}).(*spell); held != nil {
		t.spells.leave(held)
	}
}

func spanName(op nodekit.Operation) string {
	switch op.Kind {
	case nodekit.OperationStep, nodekit.OperationHandler:
		return op.Name
	case nodekit.OperationCRI:
		return criService(op.Name) + "/" + op.Name // as in the kubelet's traces
	case nodekit.OperationHook:
		return path.Join(op.Hook, op.Name)
	default:
		// Alone, a name such as "Update" would not say of what.
		return string(op.Kind) + "/" + op.Name
	}
}

func spanKind(op nodekit.Operation) trace.SpanKind {
	switch op.Kind {
	case nodekit.OperationCRI, nodekit.OperationCSI, nodekit.OperationDRA, nodekit.OperationDevicePlugin:
		return trace.SpanKindClient
	case nodekit.OperationPodResources:
		return trace.SpanKindServer
	default:
		return trace.SpanKindInternal
	}
}

// criService returns the gRPC service that has a method. Only one of the two deals with images.
func criService(method string) string {
	if strings.Contains(method, "Image") {
		return "runtime.v1.ImageService"
	}
	return "runtime.v1.RuntimeService"
}

func attributesOf(op nodekit.Operation) (attributes []attribute.KeyValue) {
	add := func(key, value string) {
		if value != "" {
			attributes = append(attributes, attribute.String(key, value))
		}
	}
	add("k8s.namespace.name", op.Pod.Namespace)
	add("k8s.pod.name", op.Pod.Name)
	add("k8s.pod.uid", string(op.Pod.UID))
	add("k8s.container.name", op.Container)
	add("nodekit.hook", op.Hook)
	add("nodekit.subject", op.Subject)
	add("nodekit.provider", op.Provider)
	if op.Kind == nodekit.OperationCRI {
		add("rpc.system", "grpc")
		add("rpc.service", criService(op.Name))
		add("rpc.method", op.Name)
	}
	return attributes
}

// describeFailure leaves out the error's message, which may quote a secret.
func describeFailure(span trace.Span, err error) {
	kind := errorType(err)
	span.SetAttributes(attribute.String("error.type", kind))
	span.SetStatus(codes.Error, kind)
}

// errorType returns one word for an error.
func errorType(err error) string {
	if refusal, ok := errors.AsType[*nodekit.RefusalError](err); ok && refusal.Reason != "" {
		return refusal.Reason
	}
	if wait, ok := errors.AsType[*nodekit.WaitError](err); ok && wait.Reason != "" {
		return wait.Reason
	}
	if answer, ok := status.FromError(err); ok {
		return answer.Code().String()
	}
	return status.FromContextError(err).Code().String()
}

// withTraceparent has gRPC calls name ctx's span as their parent. One that is not sampled
// is named too, so that the runtime does not record half a trace.
func withTraceparent(ctx context.Context) context.Context {
	fields := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, fields)
	for key, value := range fields {
		ctx = metadata.AppendToOutgoingContext(ctx, key, value)
	}
	return ctx
}
