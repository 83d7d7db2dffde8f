package status

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Waits returns what a pod waits for from the API server: to take its status, or to
// complete its deletion.
func (m *Manager) Waits(uid types.UID) []nodekit.Wait {
	snapshot := m.opts.Store.Get(uid)
	if snapshot == nil || snapshot.APICopy == nil || snapshot.Removed {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	w := m.writers[uid]
	if w == nil {
		return nil
	}
	pod, wait := snapshot.APICopy, w.wait
	deleting := snapshot.Source == nodekit.SourceAPI && pod.DeletionTimestamp != nil && m.finished[uid] == snapshot.Life
	onlyDeletionIsLeft := deleting && isTerminal(pod.Status.Phase)
	switch {
	case w.active && !onlyDeletionIsLeft:
		wait.For = "the API server to take its status"
	case !deleting:
		return nil
	case len(pod.Finalizers) > 0 && wait.Err == nil:
		wait.For = fmt.Sprintf("controllers to remove its finalizers %q", pod.Finalizers)
	default:
		wait.For = "the API server to delete it"
	}
	return []nodekit.Wait{wait}
}

// noteResult records how a try has ended, and when the next one comes.
func (w *writer) noteResult(err error, nextTry time.Time) {
	w.manager.mu.Lock()
	defer w.manager.mu.Unlock()
	w.wait.Err, w.wait.NextTry = err, nextTry
}
