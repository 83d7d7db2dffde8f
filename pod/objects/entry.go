package objects

import (
	"bytes"
	"context"
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/background"
)

// apiObject is a *v1.ConfigMap or a *v1.Secret.
type apiObject interface {
	runtime.Object
	metav1.Object
}

// entry follows one ConfigMap or Secret, as the store of a reflector. The
// cache's lock guards its fields.
type entry struct {
	cache  *Cache
	ref    reference
	stop   context.CancelFunc
	listed chan struct{} // closed once the API server has answered

	pods    sets.Set[types.UID]
	object  apiObject // nil if there is none, or it is not yet known
	failure error     // why it is not yet known
	missed  bool      // a reader was turned away, so the first answer must wake its pod
}

// follow adds an entry and starts its watch. It takes over the pods and the
// object of the entry that it replaces, if any. The lock must be held.
func (c *Cache) follow(ref reference, replaced *entry) *entry {
	wanted, stop := context.WithCancel(context.Background())
	e := &entry{cache: c, ref: ref, stop: stop, listed: make(chan struct{}), pods: sets.New[types.UID]()}
	if replaced != nil {
		e.pods, e.object = replaced.pods, replaced.object
	}
	c.entries[ref] = e
	c.watches.Go(func(ctx context.Context) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(wanted, cancel)()
		ref.feed(c.client)(ctx, e, e.fail)
	})
	return e
}

// immutable reports whether the watch has ended because it had nothing to add.
func (e *entry) immutable() bool {
	if !background.IsClosed(e.listed) {
		return false
	}
	switch object := e.object.(type) {
	case *v1.ConfigMap:
		return ptr.Deref(object.Immutable, false)
	case *v1.Secret:
		return ptr.Deref(object.Immutable, false)
	default:
		return false
	}
}

func (e *entry) fail(err error) {
	e.cache.mu.Lock()
	defer e.cache.mu.Unlock()
	e.failure = err
}

func (e *entry) set(object apiObject) {
	if object != nil {
		// Annotations often hold a second copy of the data.
		object.SetAnnotations(nil)
		object.SetManagedFields(nil)
	}
	var changedFor, curedFor []types.UID

	e.cache.mu.Lock()
	first := !background.IsClosed(e.listed)
	mayHaveBeenRead := !first || e.object != nil
	if e.missed || (mayHaveBeenRead && !sameData(e.object, object)) {
		changedFor = e.pods.UnsortedList()
	}
	// A pod can wait only for an object or a key, so other changes must not hasten its retries.
	if e.missed || gains(e.object, object) {
		curedFor = changedFor
	}
	if e.object != nil && object == nil {
		changedFor = nil
		e.cache.watches.After(deletionGrace, func(context.Context) { e.announceIfAbsent() })
	}
	e.object, e.failure, e.missed = object, nil, false
	if first {
		close(e.listed)
	}
	if e.immutable() {
		e.stop()
	}
	e.cache.mu.Unlock()

	e.cache.announce(changedFor, curedFor)
}

// deletionGrace keeps an optional volume's files while its object is deleted and made anew.
const deletionGrace = 5 * time.Second

func (e *entry) announceIfAbsent() {
	var pods []types.UID
	e.cache.mu.Lock()
	if e.object == nil {
		pods = e.pods.UnsortedList()
	}
	e.cache.mu.Unlock()
	e.cache.announce(pods, nil)
}

// sameData reports whether two objects, which may be nil, give pods the same. Their
// versions can't tell: those change with any annotation, and repeat after a restore of etcd.
func sameData(a, b apiObject) bool {
	if a == nil || b == nil {
		return a == b
	}
	if a, ok := a.(*v1.Secret); ok {
		b := b.(*v1.Secret)
		return a.Type == b.Type && maps.EqualFunc(a.Data, b.Data, bytes.Equal)
	}
	x, y := a.(*v1.ConfigMap), b.(*v1.ConfigMap)
	return maps.Equal(x.Data, y.Data) && maps.EqualFunc(x.BinaryData, y.BinaryData, bytes.Equal)
}

// gains reports whether an object has appeared, or has a key that it lacked.
func gains(old, object apiObject) bool {
	if old == nil {
		return object != nil
	}
	return !keysOf(old).IsSuperset(keysOf(object))
}

func keysOf(object apiObject) sets.Set[string] {
	switch object := object.(type) {
	case *v1.ConfigMap:
		return sets.KeySet(object.Data).Union(sets.KeySet(object.BinaryData))
	case *v1.Secret:
		return sets.KeySet(object.Data)
	default:
		return nil
	}
}

// own returns item if it is the entry's object. Not every client honours field
// selectors: client-go's fake does not.
func (e *entry) own(item any) apiObject {
	if object := item.(apiObject); object.GetName() == e.ref.name {
		return object
	}
	return nil
}

func (e *entry) Add(item any) error { return e.Update(item) }

func (e *entry) Update(item any) error {
	if object := e.own(item); object != nil {
		e.set(object)
	}
	return nil
}

func (e *entry) Delete(item any) error {
	if e.own(item) != nil {
		e.set(nil)
	}
	return nil
}

func (e *entry) Replace(items []any, _ string) error {
	var object apiObject
	for i := 0; i < len(items) && object == nil; i++ {
		object = e.own(items[i])
	}
	e.set(object)
	return nil
}

func (*entry) Resync() error { return nil }
