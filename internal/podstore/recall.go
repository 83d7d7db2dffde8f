package podstore

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Recall is documented in pod/store.
func (s *Store) Recall(pods []*v1.Pod) bool {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.apiHasListed {
		return false
	}
	for _, pod := range pods {
		if s.pods[pod.UID] == nil {
			s.publish(pod.UID, s.withPod(nodekit.SourceAPI, pod))
		}
	}
	s.AllowStart(nodekit.SourceAPI)
	return true
}

// EndRecall is documented in pod/store.
func (s *Store) EndRecall(listed map[types.UID]bool) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.apiHasListed = true
	for uid, snapshot := range s.pods {
		if snapshot.Recalled() && !listed[uid] {
			s.remove(uid)
		}
	}
}
