package sim

import (
	"maps"
	"slices"
	"strconv"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

type object interface {
	runtime.Object
	metav1.Object
}

type key struct{ resource, name string }

// change is one revision of the storage.
type change struct {
	revision int
	kind     watch.EventType
	key      key
	object   object
}

// storage stands in for etcd. Its objects are immutable.
type storage struct {
	mu       sync.Mutex
	objects  map[key]object
	revision int
	history  []change
	// changed is closed at the next change, and restored at the next restore.
	changed, restored chan struct{}
}

func newStorage() *storage {
	return &storage{objects: map[key]object{}, revision: 1, changed: make(chan struct{}), restored: make(chan struct{})}
}

// put stores an object, or deletes the key if that is nil. The caller holds mu.
func (s *storage) put(k key, next object) {
	s.revision++
	c := change{revision: s.revision, kind: watch.Modified, key: k, object: next}
	switch old := s.objects[k]; {
	case next == nil:
		c.kind, c.object = watch.Deleted, clone(old)
		delete(s.objects, k)
	case old == nil:
		c.kind = watch.Added
		fallthrough
	default:
		s.objects[k] = next
	}
	c.object.SetResourceVersion(strconv.Itoa(s.revision))
	s.history = append(s.history, c)
	close(s.changed)
	s.changed = make(chan struct{})
}

func clone(o object) object { return o.DeepCopyObject().(object) }

// edit replaces an object with what a function makes of a copy, which is nil if there is none.
func (s *storage) edit(k key, edit func(object) object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var old object
	if s.objects[k] != nil {
		old = clone(s.objects[k])
	}
	if next := edit(old); next != nil || old != nil {
		s.put(k, next)
	}
}

// get returns an object, or nil.
func (s *storage) get(k key) object {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.objects[k]
}

// list returns a resource's objects by name. With a name, it returns only that one.
func (s *storage) list(resource, name string) (objects []object, revision int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for k, o := range s.objects {
		if k.matches(resource, name) {
			objects = append(objects, o)
		}
	}
	slices.SortFunc(objects, func(a, b object) int { return slices.Compare([]byte(a.GetName()), []byte(b.GetName())) })
	return objects, s.revision
}

func (k key) matches(resource, name string) bool {
	return k.resource == resource && (name == "" || k.name == name)
}

// since returns the changes after a revision. Like etcd, it has none after a future one.
func (s *storage) since(revision int) (changes []change, changed, restored <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first, _ := slices.BinarySearchFunc(s.history, revision+1, func(c change, r int) int { return c.revision - r })
	return s.history[first:], s.changed, s.restored
}

// A restoreFunc takes the storage back, and breaks every watch. It returns the objects before and after.
type restoreFunc func() (replaced, restored map[key]object)

// backUp returns the way back to now.
func (s *storage) backUp() restoreFunc {
	s.mu.Lock()
	defer s.mu.Unlock()
	objects, revision, history := maps.Clone(s.objects), s.revision, slices.Clip(s.history)
	return func() (replaced, restored map[key]object) {
		s.mu.Lock()
		defer s.mu.Unlock()
		replaced = s.objects
		s.objects, s.revision, s.history = maps.Clone(objects), revision, history
		close(s.restored)
		s.restored = make(chan struct{})
		return replaced, objects
	}
}
