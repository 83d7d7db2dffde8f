// Package explain says why a pod is stuck: what it waits for, since when, how the last
// try failed and when the next one comes. Below that is the pod's timeline.
//
// An [Explainer] has two kinds of input. The parts that keep a pod waiting are asked
// when a question comes, through [Explainer.AddWaits] and [Explainer.AddTroubles]. And as
// a [nodekit.Observer] it sees every step and hook, so a hook that is slow or fails is named
// without doing anything itself.
//
//	explainer, err := explain.New(nodeName, pods, explain.Options{Socket: explain.SocketPath(rootDir)})
//	explainer.AddWaits(control.Waits)
//	manager, err := lifecycle.New(pods, runtime, statuses, lifecycle.Options{Control: control, Observer: explainer})
//	go explainer.Run(ctx)
//
// # Questions
//
// It is an [http.Handler], and checks no rights itself. [Ask] is a client of its socket.
//
//	GET /explain                     the node's troubles, and its stuck pods
//	GET /explain/<namespace>/<pod>   one pod, with its timeline
//	GET /explain?pod=<pod>           likewise, in any namespace; a static pod needs no node suffix
//
// A pod is stuck if a try has failed, or if it has waited for ten seconds. Answers are plain
// text for people, or JSON with ?format=json. The Accept header is ignored, because
// kubectl always asks for JSON. Empty fields are left out, and times are RFC 3339:
//
//	node, time
//	troubles[]     what, since, lastError, nextTry
//	otherPods      how many are not stuck
//	pods[]         namespace, name, uid, state, omittedSteps
//	  waits[]      for, since, deadline, underWay[], lastError, failedIn, nextTry
//	  timeline[]   an operation, with error, tries, parts[], omittedParts and quickHooks[]
//
// An operation has kind, name, hook, container, subject, began, seconds, running, failed
// and depth. A pod that the node knows by its UID alone has no name.
//
// # Limits
//
// A pod keeps its last 50 steps until it leaves the node or the agent restarts. A failure
// that repeats takes one entry, and so do its updates. A step keeps 64 parts: those that
// failed, and the slowest. Of what succeeds within a millisecond, it keeps only the names
// of hooks. A text is cut after 1,000 bytes.
//
// No answer has the output of a container's command, or a termination message. In errors,
// the values of the pod's Secrets are replaced with [redacted], unless they are shorter than
// four bytes. Characters that are not printable are escaped, in JSON too.
package explain
