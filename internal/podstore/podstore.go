// Package podstore is the store behind pod/store, which documents it. It lives
// here so that status and podwatch can default to it when used alone.
package podstore

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/podspec"
)

// maxChangeTime is far more than one change and its subscribers ever need.
const maxChangeTime = 2 * time.Minute

// Store holds the current snapshot of each pod. It is safe for concurrent use.
type Store struct {
	// writing is held from a change until its subscribers have returned, which
	// orders the notifications. It guards the fields next to it.
	writing     background.Mutex
	revision    uint64
	subscribers []*subscriber
	nextLives   map[types.UID]nextLife
	// apiHasListed means that it is too late to recall pods.
	apiHasListed bool

	sources sources

	reading sync.RWMutex
	pods    map[types.UID]*nodekit.PodSnapshot
}

type subscriber struct {
	notify func(old, current *nodekit.PodSnapshot)
}

// nextLife is a pod that came back before its last life was forgotten.
type nextLife struct {
	source nodekit.PodSource
	pod    *v1.Pod
}

// New returns an empty store that waits for the given sources to sync.
func New(sources ...nodekit.PodSource) *Store {
	s := &Store{nextLives: map[types.UID]nextLife{}, pods: map[types.UID]*nodekit.PodSnapshot{}}
	s.sources.init(sources)
	return s
}

// Put is documented in pod/store.
func (s *Store) Put(source nodekit.PodSource, pod *v1.Pod) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.put(source, pod)
}

func (s *Store) put(source nodekit.PodSource, pod *v1.Pod) {
	if old := s.pods[pod.UID]; old != nil && old.Removed {
		s.nextLives[pod.UID] = nextLife{source, pod}
		return
	}
	next := s.withPod(source, pod)
	if next.Source == nodekit.SourceAPI {
		next.APICopy = pod
	}
	s.publish(pod.UID, next)
}

// withPod returns the snapshot that follows a pod's present one, or begins its life.
func (s *Store) withPod(source nodekit.PodSource, pod *v1.Pod) *nodekit.PodSnapshot {
	next := nodekit.PodSnapshot{Source: source, Life: s.revision + 1}
	seen := time.Now().Format(time.RFC3339Nano)
	if old := s.pods[pod.UID]; old != nil {
		next, seen = *old, old.Pod.Annotations[nodekit.SeenAnnotation]
	}
	// The annotations are always overwritten: a pod can't claim to be static.
	local := *podspec.WithRequests(pod)
	local.Annotations = make(map[string]string, len(pod.Annotations)+2)
	maps.Copy(local.Annotations, pod.Annotations)
	local.Annotations[nodekit.SourceAnnotation] = string(next.Source)
	local.Annotations[nodekit.SeenAnnotation] = seen
	next.Pod = &local
	return &next
}

// SetMirror is documented in pod/store.
func (s *Store) SetMirror(uid types.UID, mirror *v1.Pod) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if old := s.pods[uid]; old != nil && old.Source != nodekit.SourceAPI && old.APICopy != mirror {
		next := *old
		next.APICopy = mirror
		s.publish(uid, &next)
	}
}

// SetStatus is documented in pod/store.
func (s *Store) SetStatus(uid types.UID, status *v1.PodStatus) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if old := s.pods[uid]; old != nil {
		next := *old
		next.Status = status
		s.publish(uid, &next)
	}
}

// Remove is documented in pod/store.
func (s *Store) Remove(uid types.UID) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.remove(uid)
}

func (s *Store) remove(uid types.UID) {
	delete(s.nextLives, uid)
	if old := s.pods[uid]; old != nil && !old.Removed {
		next := *old
		next.Removed = true
		if old.Source == nodekit.SourceAPI {
			next.APICopy = nil
		}
		s.publish(uid, &next)
	}
}

// Renew is documented in pod/store.
func (s *Store) Renew(uid types.UID) {
	s.writing.Lock()
	defer s.writing.Unlock()
	old := s.pods[uid]
	if old == nil || old.Removed || !old.Source.Mirrored() {
		return
	}
	s.nextLives[uid] = nextLife{old.Source, old.Pod}
	next := *old
	next.Removed = true
	s.publish(uid, &next)
}

// Forget is documented in pod/store.
func (s *Store) Forget(uid types.UID) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.pods[uid] != nil {
		s.publish(uid, nil)
	}
	if next, ok := s.nextLives[uid]; ok {
		delete(s.nextLives, uid)
		s.put(next.source, next.pod)
	}
}

func (s *Store) publish(uid types.UID, current *nodekit.PodSnapshot) {
	s.revision++
	s.reading.Lock()
	old := s.pods[uid]
	if current == nil {
		delete(s.pods, uid)
	} else {
		current.Revision = s.revision
		s.pods[uid] = current
	}
	s.reading.Unlock()
	for _, sub := range s.subscribers {
		sub.notify(old, current)
	}
}

// Healthy is documented in pod/store.
func (s *Store) Healthy() error {
	if held := s.writing.HeldFor(); held > maxChangeTime {
		return fmt.Errorf("a subscriber has held up all changes to pods for %s", held.Round(time.Second))
	}
	return nil
}

// Get is documented in pod/store.
func (s *Store) Get(uid types.UID) *nodekit.PodSnapshot {
	s.reading.RLock()
	defer s.reading.RUnlock()
	return s.pods[uid]
}

// All is documented in pod/store.
func (s *Store) All() iter.Seq[*nodekit.PodSnapshot] {
	return func(yield func(*nodekit.PodSnapshot) bool) {
		s.reading.RLock()
		all := slices.AppendSeq(make([]*nodekit.PodSnapshot, 0, len(s.pods)), maps.Values(s.pods))
		s.reading.RUnlock()
		slices.SortFunc(all, func(a, b *nodekit.PodSnapshot) int { return cmp.Compare(a.Pod.UID, b.Pod.UID) })
		slices.Values(all)(yield)
	}
}

// Subscribe is documented in pod/store.
func (s *Store) Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func()) {
	s.writing.Lock()
	defer s.writing.Unlock()
	for snapshot := range s.All() {
		notify(nil, snapshot)
	}
	sub := &subscriber{notify}
	s.subscribers = append(s.subscribers, sub)
	return func() {
		s.writing.Lock()
		defer s.writing.Unlock()
		s.subscribers = slices.DeleteFunc(s.subscribers, func(other *subscriber) bool { return other == sub })
	}
}
