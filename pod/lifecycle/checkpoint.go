package lifecycle

import (
	"cmp"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/status"
)

// checkpointVersion numbers the format of a checkpoint's file.
const checkpointVersion = 1

// checkpoint is what must be known of a pod after a restart of the agent, and what
// neither the runtime nor the API server can be trusted to tell. It is immutable.
// Its maps are keyed by container name.
type checkpoint struct {
	// Termination is set if the node is failing the pod, as in an eviction.
	Termination *terminationRecord `json:"termination,omitempty"`
	// Starts has the last instance that the runtime was asked to start, for each
	// container that must not run twice.
	Starts map[string]startRecord `json:"starts,omitempty"`
	// PostStarts is [progress.postStarts].
	PostStarts map[string]instanceID `json:"postStarts,omitempty"`
	// Stops says why the node stops, or has stopped, a container's last instance that started.
	Stops map[string]stopRecord `json:"stops,omitempty"`
	// BackOffs is [progress.crashDelays], in order.
	BackOffs []backOffRecord `json:"backOffs,omitempty"`
	// Exits are those that the API server may not have seen yet, and that would be
	// missed if the runtime lost the instance or the pod's files were cleaned up.
	Exits map[string]exitRecord `json:"exits,omitempty"`
	// Reclaimed is [progress.reclaimed].
	Reclaimed []reclaimedRecord `json:"reclaimed,omitempty"`
	// RestartingAll and Superseded, in order, are [progress.fullRestart].
	RestartingAll bool         `json:"restartingAll,omitempty"`
	Superseded    []instanceID `json:"superseded,omitempty"`
}

// instanceID is a [nodekit.ContainerID] in a file.
type instanceID struct {
	Runtime string `json:"runtime,omitempty"`
	ID      string `json:"id,omitempty"`
}

type terminationRecord struct {
	Reason     string          `json:"reason"`
	Message    string          `json:"message"`
	Disruption bool            `json:"disruption,omitempty"`
	Grace      metav1.Duration `json:"grace"`
}

type startRecord struct {
	Instance     instanceID `json:"instance"`
	RestartCount int32      `json:"restartCount"`
}

type stopRecord struct {
	Instance instanceID `json:"instance"`
	Cause    stopCause  `json:"cause"`
}

type backOffRecord struct {
	Container    string          `json:"container"`
	RestartCount int32           `json:"restartCount"`
	Delay        metav1.Duration `json:"delay"`
}

type exitRecord struct {
	Instance     instanceID `json:"instance"`
	RestartCount int32      `json:"restartCount"`
	StartedAt    time.Time  `json:"startedAt,omitzero"`
	FinishedAt   time.Time  `json:"finishedAt,omitzero"`
	ExitCode     int32      `json:"exitCode"`
	Reason       string     `json:"reason,omitempty"`
	Message      string     `json:"message,omitempty"`
	Image        string     `json:"image,omitempty"`
	ImageRef     string     `json:"imageRef,omitempty"`
}

// makeCheckpoint returns what must outlive the agent. It leaves out Starts, which
// each start adds for itself at the last moment.
func makeCheckpoint(f facts, progress *progress) checkpoint {
	var c checkpoint
	if end := progress.termination; end.failure != nil && !comesBack(f.pod, end.failure) {
		c.Termination = &terminationRecord{
			Reason:     end.failure.Reason,
			Message:    end.failure.Message,
			Disruption: end.failure.Disruption,
			Grace:      metav1.Duration{Duration: end.grace},
		}
	}
	for name, id := range progress.postStarts {
		put(&c.PostStarts, name, instanceID(id))
	}
	for key, delay := range progress.crashDelays {
		c.BackOffs = append(c.BackOffs, backOffRecord{key.name, key.restartCount, metav1.Duration{Duration: delay}})
	}
	slices.SortFunc(c.BackOffs, func(a, b backOffRecord) int {
		return cmp.Or(cmp.Compare(a.Container, b.Container), cmp.Compare(a.RestartCount, b.RestartCount))
	})
	for i := range progress.reclaimed {
		c.Reclaimed = append(c.Reclaimed, reclaimedRecordOf(&progress.reclaimed[i]))
	}
	c.RestartingAll = progress.fullRestart.stopping
	for id := range progress.fullRestart.superseded {
		c.Superseded = append(c.Superseded, instanceID(id))
	}
	slices.SortFunc(c.Superseded, func(a, b instanceID) int { return cmp.Compare(a.ID, b.ID) })
	for spec := range podspec.All(f.pod) {
		instance := lastStarted(f.state, spec.Name)
		if instance == nil {
			continue
		}
		// That the pod ends is known from its source, its status or Termination.
		if s, stopped := progress.stops[instance.ID]; stopped && !s.pending && s.cause != podEnding {
			put(&c.Stops, spec.Name, stopRecord{instanceID(instance.ID), s.cause})
		}
		if exitMatters(f.pod, spec, instance, progress) {
			put(&c.Exits, spec.Name, exitRecordOf(instance))
		}
	}
	return c
}

// comesBack reports whether the next agent is to start a pod that the node has failed.
// A static pod has no controller to replace it.
func comesBack(pod *v1.Pod, failure *status.Failure) bool {
	policy := pod.Spec.RestartPolicy
	return nodekit.IsStatic(pod) && (policy == v1.RestartPolicyAlways || policy == v1.RestartPolicyOnFailure && failure.Disruption)
}

// lastStarted returns a container's newest instance that is past its creation, or nil.
// One that is only created may yet be removed, and its predecessor then counts again.
func lastStarted(state *nodekit.PodState, name string) *nodekit.ContainerState {
	for i := range state.Containers {
		instance := &state.Containers[i]
		if instance.Name == name && instance.Phase != nodekit.ContainerCreated {
			return instance
		}
	}
	return nil
}

// exitMatters reports whether a checkpoint must hold the exit of an instance.
func exitMatters(pod *v1.Pod, c podspec.Container, instance *nodekit.ContainerState, progress *progress) bool {
	if instance.Phase != nodekit.ContainerExited {
		return false
	}
	// The message's file goes when the pod is cleaned up.
	if progress.stage.isEnding() && instance.Message != "" {
		return true
	}
	return runsToCompletion(pod, c) && !c.Restarts(pod, instance)
}

// needsCheckpoint reports whether a pod has a checkpoint even while it is empty. An
// empty one proves that nothing was started, and it holds a place on a disk that
// may be full by the time that the pod is evicted.
func needsCheckpoint(pod *v1.Pod) bool {
	for c := range podspec.All(pod) {
		if runsToCompletion(pod, c) {
			return true
		}
	}
	return false
}

func exitRecordOf(instance *nodekit.ContainerState) exitRecord {
	return exitRecord{
		Instance:     instanceID(instance.ID),
		RestartCount: instance.RestartCount,
		StartedAt:    instance.StartedAt.UTC(),
		FinishedAt:   instance.FinishedAt.UTC(),
		ExitCode:     instance.ExitCode,
		Reason:       instance.Reason,
		Message:      instance.Message,
		Image:        instance.Image,
		ImageRef:     instance.ImageRef,
	}
}

func (r exitRecord) instance(name string) nodekit.ContainerState {
	return nodekit.ContainerState{
		ID:           nodekit.ContainerID(r.Instance),
		Name:         name,
		Phase:        nodekit.ContainerExited,
		RestartCount: r.RestartCount,
		StartedAt:    r.StartedAt,
		FinishedAt:   r.FinishedAt,
		ExitCode:     r.ExitCode,
		Reason:       r.Reason,
		Message:      r.Message,
		Image:        r.Image,
		ImageRef:     r.ImageRef,
	}
}

// restore takes up where an earlier agent left off. A stop begins again with its
// preStop handler and its whole grace period, because it is unknown how far it came.
func (p *progress) restore(c checkpoint, now time.Time) {
	if t := c.Termination; t != nil {
		failure := &status.Failure{Reason: t.Reason, Message: t.Message, Disruption: t.Disruption}
		p.terminate(terminateWithin(t.Grace.Duration, now, failure))
	}
	for name, id := range c.PostStarts {
		p.postStarts[name] = nodekit.ContainerID(id)
	}
	for _, s := range c.Stops {
		p.stops[nodekit.ContainerID(s.Instance)] = containerStop{cause: s.Cause}
	}
	for _, b := range c.BackOffs {
		p.crashDelays[instanceKey{b.Container, b.RestartCount}] = b.Delay.Duration
	}
	for _, r := range c.Reclaimed {
		p.reclaimed = append(p.reclaimed, r.instance())
	}
	p.fullRestart = fullRestart{stopping: c.RestartingAll, superseded: sets.New[nodekit.ContainerID]()}
	for _, id := range c.Superseded {
		p.fullRestart.superseded.Insert(nodekit.ContainerID(id))
	}
}

// put sets a key in a map that may be nil.
func put[V any](m *map[string]V, key string, value V) {
	if *m == nil {
		*m = map[string]V{}
	}
	(*m)[key] = value
}
