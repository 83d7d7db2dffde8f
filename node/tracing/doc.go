// Package tracing sends traces of a node's work to an OpenTelemetry collector, as the
// kubelet does under its tracing setting: OTLP over gRPC, without TLS.
//
//	tracer, err := tracing.New(nodeName, tracing.Options{SamplingRatePerMillion: 10_000})
//	go tracer.Run(ctx)
//
// A [Tracer] is a [nodekit.Observer], for pod/lifecycle and criclient. Its Handler wraps
// the routes of node/server. It sets none of OpenTelemetry's globals.
//
// # Spans
//
// A trace is one spell of work on one pod, such as its start, a restart or its end:
//
//	syncPod
//	  Admit                                      a step
//	    allocation/AdmitPod                      a hook, and its method
//	  Prepare
//	    volume/PreparePod
//	      Volume/SetUp                           a part's own work, by kind and name
//	  RunSandbox
//	    runtime.v1.RuntimeService/RunPodSandbox  a CRI call
//	      …                                      the runtime's own spans
//
// The spell is over when the pod has had no operation for five seconds, or at its first
// pause after five minutes. A request to the server is a span too, under its caller's if it
// has a traceparent. Work that belongs to neither, such as a relist or an exec probe, is a
// trace of its own. The runtime gets each call's traceparent in its gRPC metadata.
//
// A hook adds spans of its own with the provider of [trace.SpanFromContext].
//
// The resource has service.name "kubelet" and the node as host.name, and what
// OTEL_RESOURCE_ATTRIBUTES adds. Spans have those of these that apply:
//
//	k8s.namespace.name, k8s.pod.name, k8s.pod.uid, k8s.container.name
//	nodekit.hook, nodekit.subject, nodekit.provider, error.type
//	rpc.system, rpc.service, rpc.method
//	http.request.method, http.route, http.response.status_code
//
// No span has an error's message, or a request's path or query: they can quote a command
// or its output. A failure is known by its gRPC code or its reason.
//
// # A collector that is away
//
// Spans wait in a queue of 4096, and those that don't fit are dropped. So is a batch that
// the collector has not taken in ten seconds. No operation waits for any of this.
package tracing
