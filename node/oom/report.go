package oom

import (
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
)

const (
	// gatherTime lets the other sources catch up with the first, and a group's kills end.
	gatherTime = time.Second
	// statusWait is how long an event may wait for a status to name its container.
	statusWait = 10 * time.Second
	// maxGap is the time between events in a long storm of kills.
	maxGap = time.Minute
)

// A schedule says when the next event about one object is due.
type schedule struct {
	// noticed and due are zero while there is nothing to report.
	noticed, due time.Time
	last         time.Time
	gap          time.Duration
}

// notice plans an event, unless one is planned.
func (s *schedule) notice(now time.Time) {
	if !s.due.IsZero() {
		return
	}
	if now.Sub(s.last) > maxGap {
		s.gap = 0 // The storm is over.
	}
	s.noticed = now
	s.due = now.Add(max(gatherTime, s.gap-now.Sub(s.last)))
}

func (s *schedule) isDue(now time.Time) bool { return !s.due.IsZero() && !s.due.After(now) }

func (s *schedule) done(now time.Time) {
	*s = schedule{last: now, gap: min(2*max(s.gap, gatherTime), maxGap)}
}

// describe ends with the pod's total, which is all that is left of earlier events once the
// recorder has combined them.
func (p *pod) describe(f finding) string {
	owner := "the pod"
	if f.container != "" {
		owner = "container " + f.container
	}
	message := fmt.Sprintf("A process of %s was killed for lack of memory", owner)
	lead := ": "
	if f.kills > 1 {
		message = fmt.Sprintf("%d processes of %s were killed for lack of memory", f.kills, owner)
		lead = ", among them "
	}
	if v := f.victim; v != nil {
		message += fmt.Sprintf("%s%q (pid %d), %s", lead, v.name, v.pid, p.describeLimit(v.fullCgroup))
	}
	if p.Kills > f.kills {
		message += fmt.Sprintf("; %d in this pod so far", p.Kills)
	}
	return message
}

func (p *pod) describeLimit(fullCgroup string) string {
	switch {
	case fullCgroup == "":
		return "when the machine ran out"
	case fullCgroup == p.cgroup && !hasItsContainersLimit(p.snapshot.Pod):
		return "at the pod's limit"
	case isWithin(fullCgroup, p.cgroup):
		return "at the container's limit"
	default:
		return "at the limit that the node's pods share"
	}
}

// hasItsContainersLimit reports whether a pod's limit is just that of its only container.
// The pod's cgroup is then usually full first, because it holds the sandbox too.
func hasItsContainersLimit(pod *v1.Pod) bool {
	if pod.Spec.Resources != nil && !pod.Spec.Resources.Limits.Memory().IsZero() {
		return false
	}
	if len(pod.Spec.Containers) != 1 || len(pod.Spec.InitContainers) > 0 {
		return false
	}
	return !pod.Spec.Containers[0].Resources.Limits.Memory().IsZero()
}
