package nodekit

import "time"

// Termination is a component's demand that a pod end as Failed, as in an eviction.
type Termination struct {
	// Reason and Message go into the pod's status.
	Reason, Message string
	// Grace is the most time that the containers get to stop. It never lengthens
	// a termination that is under way.
	Grace time.Duration
	// Disruption adds the DisruptionTarget condition, which tells controllers that
	// the pod was not at fault.
	Disruption bool
}
