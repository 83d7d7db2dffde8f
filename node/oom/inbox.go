package oom

import (
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// An inbox holds what other goroutines have for the watcher, so that none waits for it.
type inbox struct {
	wake chan struct{}

	mu      sync.Mutex
	changes []podChange
	alarms  sets.Set[string]
}

type podChange struct{ old, current *nodekit.PodSnapshot }

func (in *inbox) notify() { background.Notify(in.wake) }

func (in *inbox) podChanged(old, current *nodekit.PodSnapshot) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.changes = append(in.changes, podChange{old, current})
	in.notify()
}

// alarm says that a pod may have had a kill.
func (in *inbox) alarm(podCgroup string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.alarms == nil {
		in.alarms = sets.New[string]()
	}
	in.alarms.Insert(podCgroup)
	in.notify()
}

func (in *inbox) take() ([]podChange, sets.Set[string]) {
	in.mu.Lock()
	defer in.mu.Unlock()
	changes, alarms := in.changes, in.alarms
	in.changes, in.alarms = nil, nil
	return changes, alarms
}
