package oom

import "slices"

// noInstance is the ID for processes in the pod's cgroup itself.
const noInstance = ""

// keptInstances is how many a tally keeps before it drops those that are over and done with.
const keptInstances = 16

// A tally counts one pod's kills, and is what the state file has of the pod. Sources overlap,
// so most of its methods raise a count to what a source proves, and add nothing to it.
type tally struct {
	Kills    int64 `json:"kills"`
	Reported int64 `json:"reported"`
	// Placed is how many of the kills are put down to an instance, kept or not.
	Placed int64 `json:"placed"`
	// Counter is the last that the pod's cgroup had. Earlier counts the kills in those that
	// it had before, as before a reboot.
	Counter counter `json:"counter,omitzero"`
	Earlier int64   `json:"earlier,omitempty"`
	// Instances are those of the pod's containers that have had a kill, oldest first.
	Instances []*instance `json:"instances,omitempty"`
}

type instance struct {
	ID string `json:"id"`
	// Container is its name, once a status has shown it.
	Container string `json:"container,omitempty"`
	Kills     int64  `json:"kills"`
	Reported  int64  `json:"reported"`
	// EndSeen means that its status of OOMKilled has been taken into account.
	EndSeen bool `json:"endSeen,omitempty"`

	// victim is the first since the last event that the log has named, or nil.
	victim *victimChosen
	// hasCgroup is as of the last reading.
	hasCgroup bool
}

func (t *tally) isEmpty() bool { return t.Kills == 0 && len(t.Instances) == 0 }

func (t *tally) hasNews() bool { return t.Kills > t.Reported }

func (i *instance) hasNews() bool { return i.Kills > i.Reported }

// instance adds one if there is none with that ID.
func (t *tally) instance(id string) *instance {
	for _, i := range t.Instances {
		if i.ID == id {
			return i
		}
	}
	i := &instance{ID: id}
	t.Instances = append(t.Instances, i)
	return i
}

// add counts a kill that no source has shown before.
func (t *tally) add(id string, victim victimChosen) {
	i := t.instance(id)
	i.Kills++
	t.Placed++
	t.Kills++
	if i.victim == nil {
		i.victim = &victim
	}
}

// raise notes that an instance has had at least so many kills.
func (t *tally) raise(i *instance, kills int64) {
	if kills <= i.Kills {
		return
	}
	t.Placed += kills - i.Kills
	t.Kills = max(t.Kills, t.Placed)
	i.Kills = kills
	if !t.hasNews() { // They were reported as the pod's.
		i.Reported = i.Kills
	}
}

// take raises the counts to what the cgroups say.
func (t *tally) take(r reading) {
	if r.pod.Kills < t.Counter.Kills {
		t.Earlier += t.Counter.processes()
	}
	t.Counter = r.pod
	t.Kills = max(t.Kills, t.Earlier+r.pod.processes())
	for id, kills := range r.instances {
		if kills > 0 {
			t.raise(t.instance(id), kills)
		}
	}
	for _, i := range t.Instances {
		_, i.hasCgroup = r.instances[i.ID]
	}
}

// A finding is some kills that one event tells of.
type finding struct {
	// container is "" if it is unknown.
	container string
	kills     int64
	victim    *victimChosen
}

// takeNews returns the kills that are not yet reported, one finding for each container,
// and counts them as reported.
func (t *tally) takeNews() []finding {
	var findings []finding
	add := func(container string, kills int64, victim *victimChosen) {
		at := slices.IndexFunc(findings, func(f finding) bool { return f.container == container })
		if at < 0 {
			findings = append(findings, finding{container, kills, victim})
			return
		}
		findings[at].kills += kills
	}

	left := t.Kills - t.Reported
	var gone []*instance
	for _, i := range t.Instances {
		if kills := min(i.Kills-i.Reported, left); kills > 0 {
			add(i.Container, kills, i.victim)
			left -= kills
			if !i.hasCgroup {
				gone = append(gone, i)
			}
		}
		i.Reported = i.Kills
		i.victim = nil
	}
	t.Reported = t.Kills

	// What only the pod's cgroup has counted was in a container's that has gone.
	switch {
	case left == 0:
	case len(gone) == 1:
		add(gone[0].Container, left, nil)
		t.raise(gone[0], gone[0].Kills+left)
	default:
		add("", left, nil)
	}
	return findings
}

// prune drops the oldest instances that no source can show again.
func (t *tally) prune(inStatus func(id string) bool) {
	surplus := len(t.Instances) - keptInstances
	t.Instances = slices.DeleteFunc(t.Instances, func(i *instance) bool {
		if surplus <= 0 || i.hasNews() {
			return false
		}
		if i.hasCgroup || inStatus(i.ID) {
			return false
		}
		surplus--
		return true
	})
}
