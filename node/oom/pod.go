package oom

import (
	"iter"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// A pod is one life of a pod on this node.
type pod struct {
	*tally
	snapshot *nodekit.PodSnapshot
	// cgroup is "" if the pod has none of its own.
	cgroup   string
	schedule schedule
}

// bareID returns the ID that a cgroup's name has, from the one that a status has.
func bareID(id string) string {
	parsed, _ := nodekit.ParseContainerID(id)
	return parsed.ID
}

// containerOf returns the name of the container that the status shows an instance for, or "".
func (p *pod) containerOf(id string) string {
	if id == noInstance {
		return ""
	}
	for c := range podstatus.Containers(p.snapshot.Status) {
		if bareID(c.ContainerID) == id {
			return c.Name
		}
		if last := c.LastTerminationState.Terminated; last != nil && bareID(last.ContainerID) == id {
			return c.Name
		}
	}
	return ""
}

func (p *pod) nameInstances() {
	for _, i := range p.Instances {
		if i.Container == "" {
			i.Container = p.containerOf(i.ID)
		}
	}
}

// awaitsStatus reports whether a status may yet say which container a new kill was in.
func (p *pod) awaitsStatus() bool {
	var placed int64
	for _, i := range p.Instances {
		if i.Container != "" {
			placed += i.Kills - i.Reported
		}
	}
	return placed == 0 || slices.ContainsFunc(p.Instances, func(i *instance) bool { return i.hasNews() && i.Container == "" })
}

// oomEnds yields the ends since a time that the status gives the reason OOMKilled.
func (p *pod) oomEnds(since time.Time) iter.Seq[*v1.ContainerStateTerminated] {
	return func(yield func(*v1.ContainerStateTerminated) bool) {
		for c := range podstatus.Containers(p.snapshot.Status) {
			for _, end := range []*v1.ContainerStateTerminated{c.LastTerminationState.Terminated, c.State.Terminated} {
				if end == nil || end.Reason != "OOMKilled" {
					continue
				}
				if bareID(end.ContainerID) == noInstance || end.FinishedAt.Time.Before(since) {
					continue
				}
				if !yield(end) {
					return
				}
			}
		}
	}
}
