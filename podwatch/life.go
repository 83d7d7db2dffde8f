package podwatch

import (
	"reflect"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// life stands for one life of a pod in the watchers' queues. After its end only
// they refer to it, so its tombstone is freed once the last of them is served.
type life struct {
	uid    types.UID
	id     uint64 // the snapshots' Life
	serial serial

	changed   atomic.Uint64 // the revision of the last change that is worth an event
	tombstone atomic.Pointer[nodekit.PodSnapshot]
	pending   bool // it is in Broadcaster.pending, whose mutex guards this

	encoding        sync.Mutex
	encoded         []byte
	encodedRevision uint64
}

// serial tells a broadcaster's lives apart, without keeping one in memory.
type serial uint64

// current returns the life's snapshot, or nil once the store has forgotten it.
func (l *life) current(store Store) *nodekit.PodSnapshot {
	if snapshot := store.Get(l.uid); snapshot != nil && snapshot.Life == l.id {
		return snapshot
	}
	return nil
}

// encode returns a snapshot's wire form, which all gRPC clients share.
func (l *life) encode(snapshot *nodekit.PodSnapshot) ([]byte, error) {
	l.encoding.Lock()
	defer l.encoding.Unlock()
	if l.encodedRevision == snapshot.Revision {
		return l.encoded, nil
	}
	encoded, err := view(snapshot).Marshal()
	if err == nil && snapshot.Revision > l.encodedRevision {
		l.encoded, l.encodedRevision = encoded, snapshot.Revision
	}
	return encoded, err
}

// view is the pod that watchers see: the node's status over the source's spec.
func view(snapshot *nodekit.PodSnapshot) *v1.Pod {
	pod := *snapshot.Pod
	pod.Status = *statusOf(snapshot)
	return &pod
}

func statusOf(snapshot *nodekit.PodSnapshot) *v1.PodStatus {
	if snapshot.Status != nil {
		return snapshot.Status
	}
	return &snapshot.Pod.Status
}

// sameView reports whether two snapshots differ only in the API server's bookkeeping.
func sameView(a, b *nodekit.PodSnapshot) bool {
	if !reflect.DeepEqual(statusOf(a), statusOf(b)) {
		return false
	}
	if a.Pod == b.Pod {
		return true
	}
	meta := a.Pod.ObjectMeta
	meta.ResourceVersion, meta.ManagedFields = b.Pod.ResourceVersion, b.Pod.ManagedFields
	return reflect.DeepEqual(&meta, &b.Pod.ObjectMeta) && reflect.DeepEqual(&a.Pod.Spec, &b.Pod.Spec)
}
