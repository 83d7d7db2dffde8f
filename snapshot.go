package nodekit

import v1 "k8s.io/api/core/v1"

// PodSource says where a pod's spec comes from.
type PodSource string

// The kubelet's sources. A vendor's own may have any other name.
const (
	SourceAPI  PodSource = "api"
	SourceFile PodSource = "file"
	SourceHTTP PodSource = "http"
)

// Mirrored reports whether the source's pods are the node's own, and so show in the
// API server only as mirror pods. The empty source is unknown, and is not.
func (s PodSource) Mirrored() bool { return s != "" && s != SourceAPI }

// Static reports whether the source's pods are static: mirrored, and also critical.
// Those of a vendor's source are critical only by their priority.
func (s PodSource) Static() bool { return s == SourceFile || s == SourceHTTP }

// The kubelet's annotations on pods.
const (
	// SourceAnnotation holds the [PodSource], on the node's own copy of a pod.
	SourceAnnotation = "kubernetes.io/config.source"
	// SeenAnnotation holds the time when the node first saw the pod.
	SeenAnnotation = "kubernetes.io/config.seen"
	// HashAnnotation holds a static pod's UID. Its mirror repeats that in
	// [v1.MirrorPodAnnotationKey].
	HashAnnotation = "kubernetes.io/config.hash"
)

// PodSnapshot is all that the node knows about one life of a pod, at one
// moment. It is immutable: a change makes a new snapshot.
type PodSnapshot struct {
	// Pod is what the source wants run. It is never nil. Its Status field is
	// what the source supplied, not the node's view.
	Pod    *v1.Pod
	Source PodSource
	// APICopy is the object that the API server was last seen to hold: the pod
	// itself, or a static pod's mirror. It is nil while there is none.
	APICopy *v1.Pod
	// Status is the node's latest status, or nil until it has made one.
	Status *v1.PodStatus
	// Removed is true once the pod has left its source. The life goes on until
	// the pod has been stopped and cleaned up.
	Removed bool
	// Life tells apart the lives of one UID, for a static pod's UID can come back.
	Life uint64
	// Revision rises with every change to any pod of the store.
	Revision uint64
}

// Recalled reports whether the pod is one of the API server's that the node only remembers,
// because that server has not answered since the agent started.
func (s *PodSnapshot) Recalled() bool {
	return s.Source == SourceAPI && s.APICopy == nil && !s.Removed
}
