package nodekit

import "k8s.io/apimachinery/pkg/runtime"

// EventRecorder publishes Kubernetes events. client-go's record.EventRecorder
// is one, and package node/events makes one for a node.
type EventRecorder interface {
	// Event must not block. nodekit always passes a *v1.ObjectReference as the
	// object. The type is v1.EventTypeNormal or v1.EventTypeWarning.
	Event(object runtime.Object, eventType, reason, message string)
}
