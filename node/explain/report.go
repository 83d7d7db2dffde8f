package explain

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

const (
	// stuckAfter is how long a pod may wait without an error before it counts as stuck.
	stuckAfter = 10 * time.Second
	// slowAfter is how long a call between steps may take before it counts as a wait.
	slowAfter = time.Second
)

// report is an answer. Its texts have passed [printable], so they are safe to write.
type report struct {
	Node      string          `json:"node"`
	Time      time.Time       `json:"time"`
	Troubles  []troubleReport `json:"troubles,omitempty"`
	Pods      []podReport     `json:"pods,omitempty"`
	OtherPods int             `json:"otherPods,omitempty"`
}

type troubleReport struct {
	What string `json:"what"`
	attempts
}

// attempts is what troubles and waits have in common.
type attempts struct {
	Since     time.Time `json:"since,omitzero"`
	LastError string    `json:"lastError,omitempty"`
	FailedIn  string    `json:"failedIn,omitempty"`
	NextTry   time.Time `json:"nextTry,omitzero"`
}

type podReport struct {
	Namespace    string       `json:"namespace,omitempty"`
	Name         string       `json:"name,omitempty"`
	UID          string       `json:"uid"`
	State        string       `json:"state"`
	Waits        []waitReport `json:"waits,omitempty"`
	Timeline     []stepReport `json:"timeline,omitempty"`
	OmittedSteps int          `json:"omittedSteps,omitempty"`
}

type waitReport struct {
	For string `json:"for"`
	attempts
	Deadline time.Time    `json:"deadline,omitzero"`
	UnderWay []spanReport `json:"underWay,omitempty"`
}

type stepReport struct {
	spanReport
	Error        string       `json:"error,omitempty"`
	Tries        int          `json:"tries,omitempty"`
	Parts        []spanReport `json:"parts,omitempty"`
	OmittedParts int          `json:"omittedParts,omitempty"`
	QuickHooks   []string     `json:"quickHooks,omitempty"`
}

type spanReport struct {
	Kind      nodekit.OperationKind `json:"kind"`
	Name      string                `json:"name"`
	Hook      string                `json:"hook,omitempty"`
	Container string                `json:"container,omitempty"`
	Subject   string                `json:"subject,omitempty"`
	Began     time.Time             `json:"began"`
	Seconds   float64               `json:"seconds"`
	Running   bool                  `json:"running,omitempty"`
	Failed    bool                  `json:"failed,omitempty"`
	Depth     uint8                 `json:"depth,omitempty"`
}

// knownPod is a pod of the store, or an orphan that is being removed.
type knownPod struct {
	nodekit.PodRef
	snapshot *nodekit.PodSnapshot // nil for an orphan
}

// knownPods returns them by namespace and name.
func (e *Explainer) knownPods() (pods []knownPod) {
	inStore := map[types.UID]bool{}
	for snapshot := range e.pods.All() {
		pods = append(pods, knownPod{refOf(snapshot), snapshot})
		inStore[snapshot.Pod.UID] = true
	}
	e.mu.Lock()
	for uid, h := range e.histories {
		if !inStore[uid] {
			pods = append(pods, knownPod{PodRef: h.pod})
		}
	}
	e.mu.Unlock()
	slices.SortFunc(pods, func(a, b knownPod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID))
	})
	return pods
}

func (e *Explainer) newReport() report { return report{Node: printable(e.nodeName), Time: time.Now()} }

// reportNode has the node's troubles and its stuck pods.
func (e *Explainer) reportNode() report {
	r := e.newReport()
	for _, troubles := range e.troubles {
		for _, t := range troubles() {
			tried := attempts{Since: t.Since, LastError: e.errorText("", t.Err), NextTry: t.NextTry}
			r.Troubles = append(r.Troubles, troubleReport{printable(t.What), tried})
		}
	}
	isStuck := func(w waitReport) bool { return w.LastError != "" || r.Time.Sub(w.Since) >= stuckAfter }
	for _, pod := range e.knownPods() {
		if p := e.reportWaits(pod, r.Time); slices.ContainsFunc(p.Waits, isStuck) {
			r.Pods = append(r.Pods, p)
		} else {
			r.OtherPods++
		}
	}
	return r
}

// reportPods has the pods that match, with their timelines. Several may share a name,
// as while a static pod is replaced.
func (e *Explainer) reportPods(matches func(nodekit.PodRef) bool) report {
	r := e.newReport()
	for _, pod := range e.knownPods() {
		if matches(pod.PodRef) {
			p := e.reportWaits(pod, r.Time)
			p.Timeline, p.OmittedSteps = e.timeline(pod.UID, r.Time)
			r.Pods = append(r.Pods, p)
		}
	}
	return r
}

func (e *Explainer) timeline(uid types.UID, now time.Time) (steps []stepReport, omitted int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	h := e.histories[uid]
	if h == nil {
		return nil, 0
	}
	for _, s := range h.steps {
		r := stepReport{spanReport: s.report(now), Error: s.err, Tries: s.tries, Parts: reportSpans(s.parts, now), OmittedParts: s.omittedParts}
		for _, hook := range s.quickHooks {
			r.QuickHooks = append(r.QuickHooks, printable(hook))
		}
		steps = append(steps, r)
	}
	return steps, h.omittedSteps
}

func reportSpans(spans []*span, now time.Time) (reports []spanReport) {
	for _, s := range spans {
		reports = append(reports, s.report(now))
	}
	return reports
}

func (s *span) report(now time.Time) spanReport {
	took := s.took
	if !s.ended {
		took = max(now.Sub(s.began), 0)
	}
	return spanReport{
		Kind: nodekit.OperationKind(printable(string(s.kind))),
		Name: printable(s.name), Hook: printable(s.hook), Container: printable(s.container), Subject: printable(s.subject),
		Began: s.began, Seconds: took.Seconds(), Running: !s.ended, Failed: s.failed, Depth: s.depth,
	}
}
