package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// Waits returns what keeps a pod from where its spec wants it, the oldest first. Probes and
// the writing of statuses are for their own parts to tell. It answers at once, even if a
// hook or the runtime hangs.
func (c *Control) Waits(uid types.UID) []nodekit.Wait {
	if w := c.worker(uid); w != nil {
		return w.waits.get()
	}
	if snapshot := c.snapshot(uid); snapshot != nil {
		return []nodekit.Wait{{For: c.manager.Load().dispatcher.whyNoWorker(snapshot)}}
	}
	return nil
}

// waitBoard is where a worker posts what its pod waits for.
type waitBoard struct {
	mu    sync.Mutex
	waits []nodekit.Wait
	// unobserved is set from when the worker asks the runtime for the pod's state until it has it.
	unobserved *nodekit.Wait
}

// post replaces the waits. One that has no time of its own dates from when it was first posted.
func (b *waitBoard) post(waits []nodekit.Wait, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	since := map[string]time.Time{}
	for _, old := range b.waits {
		since[old.For] = old.Since
	}
	for i := range waits {
		waits[i].Since = cmp.Or(waits[i].Since, since[waits[i].For], now)
	}
	b.waits = waits
}

// awaitState posts that the runtime is being asked or, given an error, when it is asked again.
func (b *waitBoard) awaitState(err error, nextTry time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.unobserved == nil {
		b.unobserved = &nodekit.Wait{For: "the runtime to report the pod's state", Since: time.Now()}
	}
	b.unobserved.Err = cmp.Or(err, b.unobserved.Err)
	b.unobserved.NextTry = nextTry
}

func (b *waitBoard) haveState() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unobserved = nil
}

func (b *waitBoard) get() []nodekit.Wait {
	b.mu.Lock()
	defer b.mu.Unlock()
	waits := slices.Clone(b.waits)
	if b.unobserved != nil {
		waits = append(waits, *b.unobserved)
	}
	slices.SortFunc(waits, func(a, b nodekit.Wait) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.For, b.For)) })
	return waits
}

// firstWait is what a pod waits for until its worker has made a plan.
func firstWait(o origin) nodekit.Wait {
	if o == originNew {
		return podAction(admit).wait(retry{})
	}
	return nodekit.Wait{For: "the agent to take it over from the one before"}
}

// listWaits returns the actions that are under way, what the plan has put off, and what
// the status shows to be up to others.
func listWaits(f facts, progress *progress, p plan, status *v1.PodStatus) []nodekit.Wait {
	waits := p.waits
	for t, a := range progress.running {
		wait := a.wait(progress.retries[t])
		wait.NextTry = time.Time{}
		waits = append(waits, wait)
	}
	if !progress.stage.isEnding() {
		waits = append(waits, conditionWaits(f.pod, status)...)
	}
	return waits
}

// wait describes an action, with how it last failed.
func (a action) wait(last retry) nodekit.Wait {
	wait := nodekit.Wait{
		For: a.goal(), Deadline: a.deadline, Err: last.err, NextTry: last.at,
		Step: string(a.step), Container: a.containerName(),
	}
	if hook, ok := errors.AsType[*nodekit.WaitError](last.err); ok && hook.NextTry.After(last.at) {
		wait.NextTry = hook.NextTry
	}
	return wait
}

// goal completes the phrase "the pod waits for".
func (a action) goal() string {
	switch a.step {
	case admit:
		return "admission to the node"
	case prepare:
		return "its volumes, devices and cgroup to be prepared"
	case update:
		return "the hooks to take in a change of the pod"
	case resize:
		return "its new resources to be applied"
	case runSandbox:
		return "its sandbox and network to be made"
	case startContainer:
		return fmt.Sprintf("container %q to start", a.container.Name)
	case preStop:
		return fmt.Sprintf("the preStop hook of container %q", a.container.Name)
	case stopContainer:
		return fmt.Sprintf("container %q to exit, because %s", a.container.Name, stopReasons[a.cause])
	case stopSandbox:
		return "its sandbox and network to be torn down"
	case removeGarbage:
		return "its old containers to be removed"
	case release:
		return "its CPUs, memory and devices to be released"
	case cleanUp:
		return "its volumes and cgroup to be cleaned up"
	case purge:
		return "its last containers and logs to be removed"
	case saveCheckpoint:
		return "its checkpoint to be saved"
	default:
		panic("lifecycle: unknown step " + a.step)
	}
}

var stopReasons = map[stopCause]string{
	podEnding:       "the pod is ending",
	sandboxLost:     "its sandbox is gone",
	stray:           "the spec has no place for it",
	unknownState:    "the runtime does not know its state",
	specChanged:     "its spec has changed",
	resized:         "its resize needs a restart",
	allRestarting:   "all containers are restarting",
	livenessFailed:  "its liveness probe failed",
	startupFailed:   "its startup probe failed",
	postStartFailed: "its postStart hook failed",
}

// conditionWaits returns a resize that the node can't grant, and the readiness gates that are shut.
func conditionWaits(pod *v1.Pod, status *v1.PodStatus) (waits []nodekit.Wait) {
	if pending := podstatus.Condition(status, v1.PodResizePending); pending != nil {
		wait := nodekit.Wait{For: "room on the node for its resize", Since: pending.LastTransitionTime.Time, Err: errors.New(pending.Message)}
		if pending.Reason == v1.PodReasonInfeasible {
			wait.For = "a change of its resize, which this node can never grant"
		}
		waits = append(waits, wait)
	}
	for _, gate := range pod.Spec.ReadinessGates {
		// A hook's condition is in the node's status, and a controller's in the pod's.
		condition := cmp.Or(podstatus.Condition(status, gate.ConditionType), podstatus.Condition(&pod.Status, gate.ConditionType))
		if condition == nil || condition.Status != v1.ConditionTrue {
			waits = append(waits, nodekit.Wait{For: fmt.Sprintf("the condition of its readiness gate %q to be set to True", gate.ConditionType)})
		}
	}
	return waits
}

// exitError says how an instance ended. Its termination message is left out, because a
// container may write anything there.
func exitError(ended *nodekit.ContainerState) error {
	if ended.Reason == "" {
		return fmt.Errorf("it exited with code %d", ended.ExitCode)
	}
	return fmt.Errorf("it exited with code %d (%s)", ended.ExitCode, ended.Reason)
}
