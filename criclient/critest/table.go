package critest

import (
	"iter"
	"maps"
)

const podUIDLabel = "io.kubernetes.pod.uid"

// A table holds sandboxes or containers. It is indexed by the pod UID label, so
// that listing one pod costs the same however many there are.
type table[T interface{ labels() map[string]string }] struct {
	byID  map[string]T
	byPod map[string]map[string]T
}

func newTable[T interface{ labels() map[string]string }]() table[T] {
	return table[T]{byID: map[string]T{}, byPod: map[string]map[string]T{}}
}

func (t table[T]) add(id string, item T) {
	uid := item.labels()[podUIDLabel]
	if t.byPod[uid] == nil {
		t.byPod[uid] = map[string]T{}
	}
	t.byID[id], t.byPod[uid][id] = item, item
}

func (t table[T]) remove(id string) {
	uid := t.byID[id].labels()[podUIDLabel]
	delete(t.byID, id)
	if delete(t.byPod[uid], id); len(t.byPod[uid]) == 0 {
		delete(t.byPod, uid)
	}
}

// candidates returns a small set that has everything with the selector's labels.
func (t table[T]) candidates(selector map[string]string) map[string]T {
	if uid, ok := selector[podUIDLabel]; ok {
		return t.byPod[uid]
	}
	return t.byID
}

// matching yields the items that have the ID, if one is given, and all the labels.
func matching[T interface{ labels() map[string]string }](items map[string]T, id string, selector map[string]string) iter.Seq[T] {
	return func(yield func(T) bool) {
		if id != "" {
			if item, ok := items[id]; ok && hasLabels(item.labels(), selector) {
				yield(item)
			}
			return
		}
		for item := range maps.Values(items) {
			if hasLabels(item.labels(), selector) && !yield(item) {
				return
			}
		}
	}
}

func hasLabels(labels, selector map[string]string) bool {
	for key, want := range selector {
		if got, ok := labels[key]; !ok || got != want {
			return false
		}
	}
	return true
}
