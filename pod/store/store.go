package store

import (
	"iter"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstore"
)

// Store holds the current snapshot of each pod. It is safe for concurrent use.
type Store struct{ pods *podstore.Store }

// New returns an empty store. The sources are those that will call MarkSynced.
// With none, pods start as soon as they are put, and a pod that was found running is
// removed only once its own source has called MarkSynced.
func New(sources ...nodekit.PodSource) *Store { return &Store{podstore.New(sources...)} }

// Put records what a source wants of a pod. A pod from the API server is also
// its own APICopy. If the UID was removed but is not yet forgotten, the new life
// stays out of sight until it is.
//
// The pod must have a UID. The snapshot has a shallow copy, whose
// [nodekit.SourceAnnotation] and [nodekit.SeenAnnotation] are always the store's.
// In it, a container's limit without a request is also its request.
func (s *Store) Put(source nodekit.PodSource, pod *v1.Pod) {
	s.pods.Put(source, pod)
}

// Recall puts pods that an earlier agent had from the API server, and lets them start while
// that server is away. Each is [nodekit.PodSnapshot.Recalled] until it is put again, and so
// has no status written. After [Store.EndRecall] it does nothing, and reports false.
func (s *Store) Recall(pods []*v1.Pod) bool {
	return s.pods.Recall(pods)
}

// EndRecall removes the recalled pods that the API server has not listed. Its source calls
// it before putting the listed ones, which may need the others' room.
func (s *Store) EndRecall(listed map[types.UID]bool) {
	s.pods.EndRecall(listed)
}

// SetMirror records the mirror of the static pod uid, or with nil that it has
// none. It does nothing if the pod is unknown.
func (s *Store) SetMirror(uid types.UID, mirror *v1.Pod) {
	s.pods.SetMirror(uid, mirror)
}

// SetStatus records the node's latest status. It does nothing if the pod is unknown.
func (s *Store) SetStatus(uid types.UID, status *v1.PodStatus) {
	s.pods.SetStatus(uid, status)
}

// Remove records that a pod has left its source. Its snapshot stays, marked
// Removed, until [Store.Forget].
func (s *Store) Remove(uid types.UID) {
	s.pods.Remove(uid)
}

// Renew gives one of the node's own pods a new life, as if its source had removed it and put
// it back. It does nothing for a pod of the API server, or one that has been removed.
func (s *Store) Renew(uid types.UID) {
	s.pods.Renew(uid)
}

// Forget ends the current life of a pod, once it has been cleaned up. If the UID
// was put again since its removal, its next life begins.
func (s *Store) Forget(uid types.UID) {
	s.pods.Forget(uid)
}

// Get returns the current snapshot of a pod, or nil.
func (s *Store) Get(uid types.UID) *nodekit.PodSnapshot {
	return s.pods.Get(uid)
}

// All yields the snapshots that were current when iteration began, by UID.
func (s *Store) All() iter.Seq[*nodekit.PodSnapshot] {
	return s.pods.All()
}

// Subscribe calls notify for each pod in the store, and then for every change,
// in order and one at a time. Old is nil when a life begins, and current is nil
// when it is forgotten. After cancel returns, notify is not called again.
//
// Notify runs within the call that made the change, so it must be quick. It may
// read the store, but must not write to it, subscribe or cancel.
func (s *Store) Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func()) {
	return s.pods.Subscribe(notify)
}

// Healthy returns an error once a subscriber has held up a change, and so all others,
// for two minutes. It does not block.
func (s *Store) Healthy() error {
	return s.pods.Healthy()
}

// AddSource adds a source to those given to New. Call it before anything runs.
func (s *Store) AddSource(source nodekit.PodSource) {
	s.pods.AddSource(source)
}

// AllowStart lets a source's pods start although it has not synced, as when it has put
// those that it remembers from an earlier run. Nothing of it is cleaned up yet.
func (s *Store) AllowStart(source nodekit.PodSource) {
	s.pods.AllowStart(source)
}

// MarkSynced records that a source has put all the pods that it had at its
// start. Repeat calls do nothing.
func (s *Store) MarkSynced(source nodekit.PodSource) {
	s.pods.MarkSynced(source)
}

// Synced returns a channel that is closed once the source has synced. For any
// source that was not given to New, such as "", that is when all have.
func (s *Store) Synced(source nodekit.PodSource) <-chan struct{} {
	return s.pods.Synced(source)
}

// MayStart returns a channel that is closed once the source's pods may start. It is
// like [Store.Synced], but [Store.AllowStart] counts too.
func (s *Store) MayStart(source nodekit.PodSource) <-chan struct{} {
	return s.pods.MayStart(source)
}

// MayCleanUp returns a channel that is closed once a pod of the source that the store
// lacks is known to be unwanted. It is like [Store.Synced], except that a store
// without sources never takes them all to have synced.
func (s *Store) MayCleanUp(source nodekit.PodSource) <-chan struct{} {
	return s.pods.MayCleanUp(source)
}

// AllSynced returns a channel that is closed once every source has synced.
func (s *Store) AllSynced() <-chan struct{} {
	return s.pods.AllSynced()
}
