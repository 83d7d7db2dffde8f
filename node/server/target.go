package server

import (
	"context"
	"net/http"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// A request waits up to syncTimeout for a pod that a restarted agent has yet to learn of.
const (
	syncTimeout = 10 * time.Second
	syncPoll    = 20 * time.Millisecond
)

var errNoPod = notFound("pod does not exist")

// targetPod finds the pod that a request's path names.
func (s *Server) targetPod(r *http.Request) (*nodekit.PodSnapshot, error) {
	ctx, cancel := context.WithTimeout(r.Context(), syncTimeout)
	defer cancel()
	for {
		synced := s.hasSynced()
		found := s.findPod(r)
		// Until its worker has looked, nothing says which containers a static pod has.
		hasStatus := found != nil && (found.Status != nil || found.Source == nodekit.SourceAPI)
		if hasStatus {
			return found, nil
		}
		if found == nil && synced {
			return nil, errNoPod
		}
		if background.Sleep(ctx, syncPoll) == nil {
			continue
		}
		if found == nil {
			return nil, &requestError{http.StatusServiceUnavailable, "the node has not yet learnt of all its pods"}
		}
		return found, nil
	}
}

// hasSynced takes a store that can't tell for one that has every pod.
func (s *Server) hasSynced() bool {
	store, ok := s.pods.(interface{ AllSynced() <-chan struct{} })
	if !ok {
		return true
	}
	select {
	case <-store.AllSynced():
		return true
	default:
		return false
	}
}

// findPod returns nil if the store has no such pod. A static pod also answers to its
// mirror's UID. While a pod is being replaced, its name means the new one.
func (s *Server) findPod(r *http.Request) *nodekit.PodSnapshot {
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
	return found
}

// supersedes reports whether a is meant rather than b, of two pods with one name.
func supersedes(a, b *nodekit.PodSnapshot) bool {
	if a.Removed != b.Removed {
		return b.Removed
	}
	return a.Life > b.Life
}

func refOf(pod *v1.Pod) nodekit.PodRef {
	return nodekit.PodRef{UID: pod.UID, Namespace: pod.Namespace, Name: pod.Name}
}
