// Package event records Kubernetes events about pods, containers and nodes,
// with the references that kubectl describe looks for.
package event

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// The reasons of the events about OOM kills. Package node/oom paces them, so package
// node/events drops none as part of a flood.
const (
	ProcessOOMKilled = "ProcessOOMKilled"
	SystemOOM        = "SystemOOM"
)

// Subject is something that events are recorded about. If its recorder is nil,
// they are dropped.
type Subject struct {
	recorder nodekit.EventRecorder
	ref      *v1.ObjectReference
}

// Pod is the subject for a pod as a whole.
func Pod(recorder nodekit.EventRecorder, pod *v1.Pod) Subject {
	return Subject{recorder, &v1.ObjectReference{
		APIVersion: "v1", Kind: "Pod",
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
	}}
}

// Container is the subject for the named container of a pod.
func Container(recorder nodekit.EventRecorder, pod *v1.Pod, name string) Subject {
	subject := Pod(recorder, pod)
	if c, ok := podspec.Find(pod, name); ok {
		subject.ref.FieldPath = fmt.Sprintf("spec.%s{%s}", c.Kind.Field(), name)
	}
	return subject
}

// Node is the subject for a node. Its UID is the node's name, as in the
// kubelet's events, so that they can be recorded before the Node exists.
func Node(recorder nodekit.EventRecorder, name string) Subject {
	return Subject{recorder, &v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: types.UID(name)}}
}

// Normalf records a routine event.
func (s Subject) Normalf(reason, format string, args ...any) {
	if s.recorder != nil {
		s.recorder.Event(s.ref, v1.EventTypeNormal, reason, fmt.Sprintf(format, args...))
	}
}

// Warningf records an event about something that went wrong.
func (s Subject) Warningf(reason, format string, args ...any) {
	if s.recorder != nil {
		s.recorder.Event(s.ref, v1.EventTypeWarning, reason, fmt.Sprintf(format, args...))
	}
}
