package lifecycle

import "fmt"

// stage is how far a pod has come in its life on the node.
type stage string

const (
	// stageAdmitting pods wait for the hooks to accept them.
	stageAdmitting stage = "Admitting"
	// stagePreparing pods hold their resources, and wait for volumes and the like.
	stagePreparing stage = "Preparing"
	// stageRunning pods have their containers started and restarted.
	stageRunning stage = "Running"

	// Terminating pods have their containers stopped, and start no more. One that was
	// not admitted or prepared may still become so, by an action that is under way.
	stageTerminatingUnadmitted stage = "TerminatingUnadmitted"
	stageTerminatingUnprepared stage = "TerminatingUnprepared"
	stageTerminating           stage = "Terminating"

	// stageReleased pods have stopped and given back their resources, so their status
	// may show a terminal phase.
	stageReleased stage = "Released"
	// stageCleanedUp pods have no volumes or cgroups, so their deletion may complete.
	// Their last containers stay, for their logs.
	stageCleanedUp stage = "CleanedUp"
	// stagePurged pods have left their source, and nothing of them is on the node.
	stagePurged stage = "Purged"
)

// milestone is what moves a pod from one stage to another.
type milestone string

const (
	admitted   milestone = "admitted"
	prepared   milestone = "prepared"
	terminated milestone = "told to terminate"
	released   milestone = "released"
	cleanedUp  milestone = "cleaned up"
	purged     milestone = "purged"
)

// transitions has every way in which a pod's stage can change.
var transitions = map[stage]map[milestone]stage{
	stageAdmitting: {admitted: stagePreparing, terminated: stageTerminatingUnadmitted},
	stagePreparing: {prepared: stageRunning, terminated: stageTerminatingUnprepared},
	stageRunning:   {terminated: stageTerminating},

	stageTerminatingUnadmitted: {admitted: stageTerminatingUnprepared, released: stageReleased},
	stageTerminatingUnprepared: {prepared: stageTerminating, released: stageReleased},
	stageTerminating:           {released: stageReleased},

	stageReleased:  {cleanedUp: stageCleanedUp},
	stageCleanedUp: {purged: stagePurged},
}

// after returns the stage that follows a milestone. The planner asks for no action
// that the table lacks.
func (s stage) after(m milestone) stage {
	next, ok := transitions[s][m]
	if !ok {
		panic(fmt.Sprintf("lifecycle: a pod in stage %s was %s", s, m))
	}
	return next
}

// holdsResources reports whether the pod has been admitted, and not yet released.
func (s stage) holdsResources() bool {
	return s == stagePreparing || s == stageTerminatingUnprepared || s.isPrepared()
}

// isPrepared reports whether the pod has been prepared, and not yet released.
func (s stage) isPrepared() bool {
	return s == stageRunning || s == stageTerminating
}

// isEnding reports whether nothing of the pod will be started again.
func (s stage) isEnding() bool {
	return s != stageAdmitting && s != stagePreparing && s != stageRunning
}

// isReleased reports whether the pod has stopped and given back its resources.
func (s stage) isReleased() bool {
	return s == stageReleased || s == stageCleanedUp || s == stagePurged
}
