// Package prober runs the startup, liveness and readiness probes of containers,
// over HTTP, HTTPS, TCP, gRPC and exec. It needs no runtime and no API server.
//
// Tell a [Manager] what runs, with [Manager.Update], whenever that may have
// changed. It calls [Options.OnChange] when a probe changes its mind, and
// [Manager.Verdicts] says what the probes now think. Acting on a verdict is the
// caller's work: a container whose startup or liveness verdict is Failing should
// be stopped. To bring your own scheduling, call [Check].
//
// # Failures and errors
//
// A failure says that the container is unwell: it refused, timed out or gave a
// bad answer. It counts towards the threshold and is not retried. An error says
// that the probe could not be made: a named port is missing, the runtime
// faulted or hung, the node ran out of sockets, or the agent itself was frozen. It
// gets three tries in a row and never counts. Both raise an Unhealthy event.
//
// A command that the container lacks is a failure. So is one that outlasts its
// timeout, which a CRI runtime counts from when the command has started.
//
// Counts and verdicts belong to one run of a container, so a restarted container
// starts afresh, even under the same ID. Liveness and readiness wait until the startup probe has passed.
//
// # Timing
//
// Probes are independent: one that hangs delays no other, and costs one timeout.
//
// A probe's first attempt comes when its initial delay ends, where the kubelet
// waits for the next tick of the period. With no initial delay that is as soon
// as the container runs. Trying early never kills early: a startup or liveness
// verdict turns Failing no sooner than initialDelaySeconds + failureThreshold ×
// periodSeconds after the container's start.
//
// Until a container first turns ready, readiness also gets extra tries, at gaps
// that grow from 20 ms (exec: 100 ms) to the period. One that fails leaves no
// trace. One that passes counts, and any further successes that the threshold
// wants are a full period apart.
//
// Once a probe is passing it moves, with one short period, into a slot that it
// shares with others, because waking up costs more than probing. Slots are
// spread over the period, and there are only as many as the load needs.
//
// # Restarts
//
// An agent that restarts passes the status that it finds on the API server as
// [Target.Published]. Containers with the same ID stay started and ready until a
// probe says otherwise, so nothing flaps.
//
// # On the wire
//
// An HTTP probe passes on a status from 200 to 399, whatever becomes of the body.
// It checks no certificate, uses no proxy, and reads the body for at most 10 KiB
// or, if it streams, 100 ms. It follows redirects within one host name. A redirect
// elsewhere passes with a ProbeWarning event, which is the only place where a body
// is shown. HTTP and gRPC connections are reset once the answer is in,
// which leaves no socket in TIME_WAIT. A TCP probe closes gracefully.
//
// In an exec probe, $(NAME) expands to the literal value in the container's env.
package prober
