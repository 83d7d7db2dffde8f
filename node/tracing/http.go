package tracing

import (
	"bufio"
	"cmp"
	"net"
	"net/http"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// Handler makes a span of each request to next, and names it after the route if next is
// or calls an [http.ServeMux]. A request's traceparent decides whether it is sampled, so
// put the handler behind authorization.
func (t *Tracer) Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
		ctx, span := t.tracer.Start(ctx, "HTTP", trace.WithSpanKind(trace.SpanKindServer))
		r = r.WithContext(ctx)
		response := &statusWriter{ResponseWriter: w}
		// The function around End keeps the SDK from recording a panic's text.
		defer func() {
			describeRequest(span, r, cmp.Or(response.code, http.StatusOK))
			span.End()
		}()
		next.ServeHTTP(response, r)
	})
}

// describeRequest leaves out the path and the query. The latter has the command of an exec.
func describeRequest(span trace.Span, r *http.Request, code int) {
	span.SetAttributes(attribute.String("http.request.method", r.Method), attribute.Int("http.response.status_code", code))
	if start := strings.Index(r.Pattern, "/"); start >= 0 {
		route := strings.TrimSuffix(r.Pattern[start:], "{$}")
		span.SetName(route)
		span.SetAttributes(attribute.String("http.route", route))
	}
	if code >= http.StatusInternalServerError {
		span.SetStatus(codes.Error, "")
	}
}

// statusWriter notes a response's status code.
type statusWriter struct {
	http.ResponseWriter
	code int // zero if the handler has named none
}

func (w *statusWriter) WriteHeader(code int) {
	w.code = code
	w.ResponseWriter.WriteHeader(code)
}

// Flush and Hijack are for handlers that assert those interfaces. Unwrap is for the rest
// of [http.ResponseController].
func (w *statusWriter) Flush() { _ = w.FlushError() }

func (w *statusWriter) FlushError() error {
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *statusWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.code = http.StatusSwitchingProtocols
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

func (w *statusWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
