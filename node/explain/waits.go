package explain

import (
	"cmp"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// reportWaits joins what the parts say that a pod waits for with what has been seen of it.
func (e *Explainer) reportWaits(pod knownPod, now time.Time) podReport {
	p := podReport{
		Namespace: printable(pod.Namespace), Name: printable(pod.Name), UID: printable(string(pod.UID)),
		State: printable(e.stateOf(pod.snapshot)),
	}
	var waits []nodekit.Wait
	for _, ask := range e.waits {
		waits = append(waits, ask(pod.UID)...)
	}
	for _, w := range waits {
		tried := attempts{Since: w.Since, LastError: e.errorText(pod.UID, w.Err), NextTry: w.NextTry}
		p.Waits = append(p.Waits, waitReport{For: printable(w.For), attempts: tried, Deadline: w.Deadline})
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	h := cmp.Or(e.histories[pod.UID], &history{firstSeen: now})
	for i, w := range waits {
		p.Waits[i].Since = cmp.Or(w.Since, h.firstSeen)
		if w.Step != "" {
			h.addDetails(&p.Waits[i], w, now)
		}
		if w.Step == admitStep && w.NextTry.IsZero() && len(p.Waits[i].UnderWay) == 0 {
			e.addAdmissionAhead(&p.Waits[i], now)
		}
	}
	p.Waits = append(p.Waits, h.slowCalls(now)...)
	return p
}

// addDetails names the hooks and calls that a step is in, and the one that last failed it.
func (h *history) addDetails(r *waitReport, w nodekit.Wait, now time.Time) {
	r.UnderWay = reportSpans(h.underWayIn(w.Step, w.Container), now)
	last := h.lastEnded(w.Step, w.Container, nil)
	if w.Err == nil || last == nil || !last.failed {
		return
	}
	r.LastError = last.err
	if last.failedIn != nil {
		r.FailedIn = last.failedIn.report(now).label()
	}
}

// addAdmissionAhead names the hook that another pod's admission is in, since pods take turns.
func (e *Explainer) addAdmissionAhead(r *waitReport, now time.Time) {
	for _, other := range e.histories {
		if parts := other.underWayIn(admitStep, ""); len(parts) > 0 {
			r.For += printable(fmt.Sprintf(", after pod %s/%s", other.pod.Namespace, other.pod.Name))
			r.UnderWay = reportSpans(parts, now)
			return
		}
	}
}

// slowCalls returns a wait if the pod is held up in calls that are part of no step, such
// as a hook that adds to its status.
func (h *history) slowCalls(now time.Time) []waitReport {
	var slow []*span
	for _, s := range h.underWay {
		if s.step == nil && now.Sub(s.began) >= slowAfter {
			slow = append(slow, s)
		}
	}
	if len(slow) == 0 {
		return nil
	}
	return []waitReport{{For: "a call to return", attempts: attempts{Since: slow[0].began}, UnderWay: reportSpans(slow, now)}}
}

// stateOf completes the phrase "the pod is".
func (e *Explainer) stateOf(s *nodekit.PodSnapshot) string {
	if s == nil {
		return "left over, and being removed"
	}
	status := cmp.Or(s.Status, &s.Pod.Status)
	state := string(cmp.Or(status.Phase, v1.PodPending))
	if ready := podstatus.Condition(status, v1.PodReady); ready != nil && ready.Status == v1.ConditionTrue {
		state += " and ready"
	}
	if status.Reason != "" {
		state += fmt.Sprintf(" (%s: %s)", status.Reason, e.withoutSecrets(s.Pod.UID, status.Message))
	}
	if s.Removed || s.Pod.DeletionTimestamp != nil {
		state += ", and being deleted"
	}
	return state
}
