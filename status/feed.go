package status

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Observe gives the manager the API server's copy of a pod or a mirror, as a
// watch adds or updates it. By that the manager notices deletion timestamps and
// outside edits. The copy must not be changed afterwards. A new UID under an old
// name implies [Manager.Forget] of the old pod, as an informer may not say so.
//
// With [Options.Store] set, Observe does nothing.
func (m *Manager) Observe(pod *v1.Pod) {
	if m.private == nil {
		return
	}
	m.setting.Lock()
	defer m.setting.Unlock()
	if old := m.observed[nameOf(pod)]; old != nil && old.UID != pod.UID {
		m.forget(old)
	}
	m.observed[nameOf(pod)] = pod
	staticUID, isMirror := mirrored(pod)
	if !isMirror {
		m.private.Put(nodekit.SourceAPI, pod)
		return
	}
	if m.private.Get(staticUID) == nil {
		// The mirror stands in until the static pod is set.
		static := *pod
		static.UID = staticUID
		m.private.Put(nodekit.SourceFile, &static)
	}
	m.private.SetMirror(staticUID, pod)
}

// Forget drops a pod or a mirror that a watch has seen deleted, or a static pod
// that has ended. With [Options.Store] set, it does nothing.
func (m *Manager) Forget(pod *v1.Pod) {
	if m.private == nil {
		return
	}
	m.setting.Lock()
	defer m.setting.Unlock()
	m.forget(pod)
}

// forget is Forget for a caller that holds m.setting.
func (m *Manager) forget(pod *v1.Pod) {
	if old := m.observed[nameOf(pod)]; old != nil && old.UID == pod.UID {
		delete(m.observed, nameOf(pod))
	}
	staticUID, isMirror := mirrored(pod)
	if !isMirror {
		m.private.Forget(pod.UID)
		return
	}
	switch snapshot := m.private.Get(staticUID); {
	case snapshot == nil || snapshot.APICopy == nil || snapshot.APICopy.UID != pod.UID:
	case snapshot.Status == nil:
		m.private.Forget(staticUID)
	default:
		m.private.SetMirror(staticUID, nil)
	}
}

// isObserved reports whether an API copy came from a watch. One that only SetStatus has
// seen may have any status that its caller put there.
func (m *Manager) isObserved(pod *v1.Pod) bool {
	if m.private == nil {
		return true
	}
	m.setting.Lock()
	defer m.setting.Unlock()
	seen := m.observed[nameOf(pod)]
	return seen != nil && seen.UID == pod.UID
}

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}

// mirrored returns the UID of the static pod of which pod is the mirror.
func mirrored(pod *v1.Pod) (types.UID, bool) {
	uid, ok := pod.Annotations[v1.MirrorPodAnnotationKey]
	return types.UID(uid), ok
}

func sourceOf(pod *v1.Pod) nodekit.PodSource {
	if nodekit.IsMirrored(pod) {
		return nodekit.PodSource(pod.Annotations[nodekit.SourceAnnotation])
	}
	return nodekit.SourceAPI
}
