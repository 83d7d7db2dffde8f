package csi

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/backoff"
)

var retryBackOff = backoff.Policy{Initial: 500 * time.Millisecond, Max: 30 * time.Second}

// certainty is what is known of the effect of a call, such as staging.
type certainty string

const (
	undone    certainty = "undone"
	uncertain certainty = "uncertain"
	done      certainty = "done"
)

// intent is what is wanted of a publication.
type intent string

const (
	// inherited publications were found on disk, and their pods have not been heard of yet.
	inherited intent = "inherited"
	wanted    intent = "wanted"
	unwanted  intent = "unwanted"
)

// volumeState is all that the planner knows of a volume. The manager's lock guards it.
type volumeState struct {
	// inherited means that an earlier agent had the volume.
	inherited bool
	// inUse means that the volume must be in the Node's volumesInUse.
	inUse bool
	// attached means that it has been found attached since its newest pod came, or failed to get it.
	attached bool
	staged   certainty
	// label is the SELinux context that it was mounted with, if any.
	label string
	// publications are in the order of their coming.
	publications []*publication
	// expandAt is when its claim is next checked for growth.
	expandAt time.Time
	// failure is that of a step for the volume as a whole.
	failure failure
}

// publication is a volume as one pod has it.
type publication struct {
	location
	volume    *volume
	intent    intent
	published certainty
	// source is nil while the publication is inherited.
	source *source
	// unsized means that it has just been published, and may yet be expanded before its use.
	unsized     bool
	republishAt time.Time
	failure     failure

	// The rest is not the planner's.

	// found is what was at the target when the driver had published it.
	found presence
	// survived means that it was mounted already when this agent first published it.
	survived bool
	// owned means that the pod's fsGroup has been dealt with.
	owned bool
	// wakesPod means that the pod has been given an error.
	wakesPod bool
	// specNames are its names in the pod's spec, where several volumes may have one claim.
	specNames []string
	// health is the driver's last answer, or nil. It is replaced, never changed.
	health *v1.PodVolumeHealth
	// stopChecks ends the checks of its health. It is nil while there are none.
	stopChecks func()
}

// failure is the last attempt at a step, if that failed.
type failure struct {
	step    step
	err     error
	delay   time.Duration
	retryAt time.Time
}

// outcome is how a step ended.
type outcome struct {
	err error
	// hadNoEffect means that the step is known to have left things as they were.
	hadNoEffect bool
}

func (p *publication) isUsable() bool { return p.published == done && !p.unsized }

// failureOf returns where a step's failure is kept.
func (v *volumeState) failureOf(a action) *failure {
	if a.step == publish || a.step == unpublish {
		return &a.publication.failure
	}
	return &v.failure
}

// begin records that an action is under way, and returns what was known of its effect before.
func (v *volumeState) begin(a action, driver offer) (before certainty) {
	switch p := a.publication; a.step {
	case attach:
		v.inUse = true
	case stage:
		before, v.staged = v.staged, uncertain
		v.label = v.labelFor(p, driver)
	case unstage:
		before, v.staged = v.staged, uncertain
	case publish:
		v.label = v.labelFor(p, driver)
		// A running pod keeps its volume, whatever comes of publishing it again.
		if before = p.published; before != done {
			p.published = uncertain
		}
	case unpublish:
		before, p.published = p.published, uncertain
	default:
	}
	return before
}

// succeed records that an action has worked. It is next due at refreshAt, if it recurs.
func (v *volumeState) succeed(a action, driver offer, before certainty, refreshAt time.Time) {
	if last := v.failureOf(a); last.step == a.step {
		*last = failure{}
	}
	switch p := a.publication; a.step {
	case attach:
		v.attached = true
	case stage:
		v.staged = done
	case unstage:
		v.staged = undone
	case publish:
		p.published = done
		p.republishAt = refreshAt
		p.unsized = before != done && driver.expands && p.source.isExpandable()
	case unpublish:
		p.published = undone
	case expand:
		p.unsized = false
		v.expandAt = refreshAt
	default:
	}
}

// fail records that an action has failed, and when to try again.
func (v *volumeState) fail(a action, before certainty, o outcome, now time.Time) {
	last := v.failureOf(a)
	if last.step != a.step {
		*last = failure{step: a.step}
	}
	last.err = o.err
	last.delay = retryBackOff.Next(last.delay)
	last.retryAt = now.Add(backoff.Jitter(last.delay))

	// The cause may be that the volume was detached by force, and is now another device.
	if (a.step == stage || a.step == publish) && !a.publication.isUsable() {
		v.attached = false
	}

	stillUndone := before == undone && o.hadNoEffect
	switch p := a.publication; {
	case a.step == stage && stillUndone:
		v.staged = undone
	case a.step == publish && stillUndone:
		p.published = undone
	case a.step == expand:
		p.unsized = false // A volume of the old size is better than none.
	}
}

// retryNow ends every back-off.
func (v *volumeState) retryNow() {
	v.failure.retryAt = time.Time{}
	for _, p := range v.publications {
		p.failure.retryAt = time.Time{}
	}
}

// dropFinished removes and returns the publications that are neither wanted nor there.
func (v *volumeState) dropFinished() (dropped []*publication) {
	v.publications = slices.DeleteFunc(v.publications, func(p *publication) bool {
		finished := p.intent == unwanted && p.published == undone
		if finished {
			dropped = append(dropped, p)
		}
		return finished
	})
	return dropped
}
