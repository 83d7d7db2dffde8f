package podwatch

import v1 "k8s.io/api/core/v1"

// EventType says what an [Event] reports. Ignore types that you don't know.
type EventType string

// The types of event.
const (
	Added    EventType = "ADDED"
	Modified EventType = "MODIFIED"
	Deleted  EventType = "DELETED"
	// Synced says that every pod that existed when the watch began has been sent.
	Synced EventType = "INITIAL_SYNC_COMPLETE"
)

// Event is one step of a watch.
type Event struct {
	Type EventType
	// Pod is nil for Synced. It may share memory with the agent: don't change it.
	Pod *v1.Pod
}
