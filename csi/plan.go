package csi

import (
	"slices"
	"time"
)

// step is something to do for a volume. Those that call the driver have the call's name.
type step string

const (
	nothing   step = ""
	attach    step = "attach"
	stage     step = "NodeStageVolume"
	publish   step = "NodePublishVolume"
	expand    step = "NodeExpandVolume"
	unpublish step = "NodeUnpublishVolume"
	unstage   step = "NodeUnstageVolume"
	// release forgets the volume, and so takes it out of volumesInUse.
	release step = "release"
	// awaitTurn is not done, but waited out: another pod has the volume in a way that can't be shared.
	awaitTurn step = "await turn"
)

// action is a step, and the publication that it is for, if any.
type action struct {
	step        step
	publication *publication
}

// offer is what the planner knows of a volume's driver.
type offer struct {
	// present means that it can be called. Otherwise nothing else is known.
	present bool
	// described means that its CSIDriver has been read, or found missing. Undoing needs no such thing.
	described bool

	attaches, stages, expands, republishes bool
	// labels means that it mounts with an SELinux context.
	labels bool
}

// facts are what the planner knows besides the volume.
type facts struct {
	driver offer
	// recovered means that no pod which an earlier agent had can turn up any more.
	recovered bool
	// suspected means that a pod whose record is damaged may have the volume.
	suspected bool
	now       time.Time
}

// plan returns what to do next for a volume, and when something more urgent than that falls
// due; zero is never. It does no I/O.
func plan(v *volumeState, f facts) (next action, wakeAt time.Time) {
	for _, a := range candidates(v, f) {
		if !f.allows(a) {
			continue
		}
		dueAt := v.dueAt(a)
		if !dueAt.After(f.now) {
			return a, wakeAt
		}
		if wakeAt.IsZero() || dueAt.Before(wakeAt) {
			wakeAt = dueAt
		}
	}
	return action{}, wakeAt
}

// candidates returns all that is to be done, now or later, with the most urgent first.
func candidates(v *volumeState, f facts) []action {
	switch {
	case len(v.publications) > 0:
	case v.inherited && !f.recovered, f.suspected:
		return nil
	case v.staged != undone:
		return []action{{step: unstage}}
	default:
		return []action{{step: release}}
	}

	// Pods that are leaving go first, since others may wait for their turn.
	var leaving, coming, upkeep []action
	for _, p := range v.publications {
		switch {
		case p.intent == unwanted:
			leaving = append(leaving, action{unpublish, p})
		case p.intent == inherited:
		case !p.isUsable():
			coming = append(coming, v.nextFor(p, f.driver))
		default:
			upkeep = append(upkeep, v.upkeepOf(p, f.driver)...)
		}
	}
	return slices.Concat(leaving, coming, upkeep)
}

// nextFor returns the first action on the way to publishing.
func (v *volumeState) nextFor(p *publication, driver offer) action {
	persistent := !p.source.inline
	switch {
	case p.unsized:
		return action{expand, p}
	case !driver.described:
		return action{publish, p} // The way there is not known yet.
	case p.published == undone && v.isTakenFrom(p, driver):
		return action{awaitTurn, p}
	case v.staged != undone && v.label != v.labelFor(p, driver):
		return action{step: unstage}
	case persistent && driver.attaches && !v.attached:
		return action{attach, p}
	case persistent && driver.stages && v.staged != done:
		return action{stage, p}
	default:
		return action{publish, p}
	}
}

// labelFor returns the SELinux context with which to mount the volume for p, or "".
func (v *volumeState) labelFor(p *publication, driver offer) string {
	switch {
	case p.published != undone:
		return v.label // What is mounted keeps its context.
	case driver.labels:
		return p.source.label
	default:
		return ""
	}
}

// isTakenFrom reports whether another pod has the volume in a way that p can't share.
func (v *volumeState) isTakenFrom(p *publication, driver offer) bool {
	suits := func(p *publication) bool { return v.labelFor(p, driver) == v.label }
	if !p.source.exclusive && suits(p) {
		return false
	}
	needsUnstage := v.staged != undone && !suits(p)
	return slices.ContainsFunc(v.publications, func(other *publication) bool {
		if other.published != undone {
			return true
		}
		// Of those that wait, the ones that suit the staged volume go first.
		return needsUnstage && other.intent == wanted && suits(other)
	})
}

// upkeepOf returns the actions that recur while a pod has the volume.
func (v *volumeState) upkeepOf(p *publication, driver offer) (actions []action) {
	if driver.republishes {
		actions = append(actions, action{publish, p})
	}
	if driver.expands && p.source.isExpandable() {
		actions = append(actions, action{expand, p})
	}
	// A doubt about the attachment or the staging goes first. The pod that raised it may have left.
	if next := v.nextFor(p, driver); len(actions) > 0 && next.step != publish {
		return []action{next}
	}
	return actions
}

// allows reports whether an action can be taken at all.
func (f facts) allows(a action) bool {
	switch a.step {
	case awaitTurn:
		return false
	case release:
		return true
	case unpublish, unstage:
		return f.driver.present
	default:
		return f.driver.present && f.driver.described
	}
}

// dueAt returns the earliest time for an action.
func (v *volumeState) dueAt(a action) time.Time {
	if a.step == expand && a.publication.unsized {
		return time.Time{}
	}
	if last := v.failureOf(a); last.step == a.step {
		return last.retryAt
	}
	switch {
	case a.step == expand:
		return v.expandAt
	case a.step == publish && a.publication.published == done:
		return a.publication.republishAt
	default:
		return time.Time{}
	}
}
