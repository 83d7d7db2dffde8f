package server

import (
	"net/http"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// targetPod finds the pod that a request's path names. A static pod also answers
// to its mirror's UID. While a pod is being replaced, its name means the new one.
func (s *Server) targetPod(r *http.Request) (*nodekit.PodSnapshot, error) {
	namespace, name, uid := r.PathValue("namespace"), r.PathValue("pod"), types.UID(r.PathValue("uid"))
	var found *nodekit.PodSnapshot
	for snapshot := range s.pods.All() {
		if snapshot.Pod.Namespace != namespace || snapshot.Pod.Name != name {
			continue
		}
		isMirrorsUID := snapshot.APICopy != nil && uid == snapshot.APICopy.UID
		if uid != "" && uid != snapshot.Pod.UID && !isMirrorsUID {
			continue
		}
		if found == nil || supersedes(snapshot, found) {
			found = snapshot
		}
	}
	if found == nil {
		return nil, notFound("pod %q does not exist", name)
	}
	return found, nil
}

// supersedes reports whether a is meant rather than b, of two pods with one name.
func supersedes(a, b *nodekit.PodSnapshot) bool {
	if a.Removed != b.Removed {
		return b.Removed
	}
	return a.Life > b.Life
}
