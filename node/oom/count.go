package oom

import (
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
)

const (
	// sigkillCode is the exit code of a container whose process got SIGKILL.
	sigkillCode = 137
	// maxExitDelay is how long after a kill the runtime may stamp the container's end.
	maxExitDelay = 10 * time.Second
)

// readLog counts the kills that the log places, and raises an alarm for any other.
//
// The log names a victim before any other source has its kill. So if readLog is called
// between reading another source and counting what that says, all that it finds later is new.
func (w *Watcher) readLog() {
	if w.kernelLog == nil {
		return
	}
	missed := w.kernelLog.drain(func(record []byte) {
		message := parseRecord(record)
		w.machine.see(message)
		switch message := message.(type) {
		case victimChosen:
			w.place(message)
		case processKilled:
			if message.pid != w.placedPID {
				w.suspectAll()
			}
			w.placedPID = 0
		}
	})
	if missed {
		w.suspectAll()
	}
}

// place counts a kill if it is in one of this node's pods.
func (w *Watcher) place(victim victimChosen) {
	var cgroup string
	names := strings.Split(victim.cgroup, "/")[1:]
	for at, name := range names {
		cgroup += "/" + name
		p := w.byCgroup[cgroup]
		if p == nil {
			continue
		}
		id := noInstance
		if at+1 < len(names) {
			id = instanceID(names[at+1])
		}
		p.add(id, victim)
		w.placedPID = victim.pid
		w.noteNews(p)
		return
	}
}

// suspectAll is for a kill that may have been anywhere.
func (w *Watcher) suspectAll() {
	w.lastUnplaced = time.Now()
	w.inbox.alarm(everyPod)
}

// readCgroups raises a pod's counts to what its cgroups say.
func (w *Watcher) readCgroups(p *pod) {
	if p.cgroup == "" {
		return
	}
	r, err := w.cgroups.read(p.cgroup)
	if err != nil {
		w.log.Error(err, "Failed to read a pod's count of OOM kills", "podUID", p.snapshot.Pod.UID)
		return
	}
	w.readLog()
	if r.pod.Kills < p.Counter.Kills {
		w.unsaved = true
	}
	p.take(r)
	w.noteNews(p)
}

// readStatus counts the kills that have ended a pod's containers.
func (w *Watcher) readStatus(p *pod) {
	for end := range p.oomEnds(w.since) {
		w.readLog()
		i := p.instance(bareID(end.ContainerID))
		if i.EndSeen {
			continue
		}
		i.EndSeen = true
		w.unsaved = true
		if w.provesKill(end) {
			p.raise(i, 1)
		}
	}
	w.noteNews(p)
	if p.snapshot.Status != nil {
		p.prune(func(id string) bool { return p.containerOf(id) != "" })
	}
}

// provesKill reports whether to believe the reason OOMKilled. On cgroup v1, containerd gives
// it to every container below a limit that was reached, however that container ends later.
func (w *Watcher) provesKill(end *v1.ContainerStateTerminated) bool {
	if w.cgroups.v2 {
		return true
	}
	if end.ExitCode != sigkillCode {
		return false
	}
	return w.kernelLog == nil || end.FinishedAt.Time.Before(w.lastUnplaced.Add(maxExitDelay))
}

// noteNews plans a pod's next event, if it needs one.
func (w *Watcher) noteNews(p *pod) {
	p.nameInstances()
	if p.hasNews() {
		p.schedule.notice(time.Now())
		w.waiting.Insert(p)
	}
}
