package sim

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// checkExplanations requires that each pod which the agent knows not to be where its spec
// wants it has an explanation, and that none shows a secret.
func (w *world) checkExplanations() {
	synctest.Wait()
	life := w.life.Load()
	parts := life.parts.Load()
	if parts == nil || life.connected.Err() != nil {
		return
	}
	for snapshot := range parts.Pods.All() {
		pod := snapshot.Pod
		answer := httptest.NewRecorder()
		parts.Explainer.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/explain/"+pod.Namespace+"/"+pod.Name+"?format=json", nil))
		var report struct {
			Pods []struct{ Waits []struct{ For string } }
		}
		if err := json.Unmarshal(answer.Body.Bytes(), &report); err != nil || len(report.Pods) != 1 {
			w.violate("%s is explained as %s", pod.Name, answer.Body)
			continue
		}
		if strings.Contains(answer.Body.String(), confidential) {
			w.violate("the explanation of %s has a secret: %s", pod.Name, answer.Body)
		}
		if why := w.whyNotAtSpec(snapshot); why != "" && len(report.Pods[0].Waits) == 0 {
			w.violate("%s waits for nothing, but %s: %s", pod.Name, why, answer.Body)
		}
	}
}

// whyNotAtSpec is empty for a pod that is ready or has ended, if the API server knows it.
func (w *world) whyNotAtSpec(s *nodekit.PodSnapshot) string {
	switch {
	case s.Removed || s.Pod.DeletionTimestamp != nil:
		return "it is being deleted"
	case s.Status == nil:
		return "it has no status"
	case !isReady(s.Status) && !hasEnded(&v1.Pod{Status: *s.Status}):
		return "it is not ready"
	case w.restored.Load():
		return "" // The agent may not know yet that its write is lost.
	}
	for _, pod := range w.apiPods() {
		if pod.UID == s.Pod.UID && pod.Status.Phase != s.Status.Phase {
			return "the API server has the phase " + string(pod.Status.Phase)
		}
	}
	return ""
}

func isReady(status *v1.PodStatus) bool {
	return slices.ContainsFunc(status.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodReady && c.Status == v1.ConditionTrue })
}
