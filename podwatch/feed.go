package podwatch

import (
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

var errGivenStore = errors.New("podwatch: the broadcaster was given a Store, so write to that")

// Put adds or updates a pod in the broadcaster's own store. The pod's status is
// shown only until the first SetStatus. Don't change the pod afterwards. Watchers
// see it with the kubelet's annotations for its source and when it was first seen.
//
// Put, SetStatus and Forget may be called before Run. They fail if
// [Options.Store] was set.
func (b *Broadcaster) Put(pod *v1.Pod) error {
	if b.own == nil {
		return errGivenStore
	}
	if pod.UID == "" {
		return fmt.Errorf("podwatch: pod %q has no metadata.uid", pod.Name)
	}
	source := nodekit.SourceAPI
	if nodekit.IsMirrored(pod) {
		source = nodekit.PodSource(pod.Annotations[nodekit.SourceAnnotation])
	}
	b.own.Put(source, pod)
	return nil
}

// SetStatus records a pod's newest status. It does nothing if the pod is unknown.
// Don't change the status afterwards.
func (b *Broadcaster) SetStatus(uid types.UID, status *v1.PodStatus) error {
	if b.own == nil {
		return errGivenStore
	}
	b.own.SetStatus(uid, status)
	return nil
}

// Forget ends a pod's life, which watchers see as Deleted; set its final status
// first. It does nothing if the pod is unknown.
func (b *Broadcaster) Forget(uid types.UID) error {
	if b.own == nil {
		return errGivenStore
	}
	b.own.Forget(uid)
	return nil
}
