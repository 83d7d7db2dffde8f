package status

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
)

// progress is how far a container has come, over all its instances.
type progress uint8

const (
	notRun progress = iota // for init containers and sidecars: in the newest sandbox
	running
	restarting // it has run, and will again
	succeeded
	failed
)

// containerView is what is known of one container.
type containerView struct {
	podspec.Container
	// newest and older are its last two instances. Either may be nil.
	newest, older *nodekit.ContainerState
	// previous is its part of the previous status. It is never nil.
	previous       *v1.ContainerStatus
	progress       progress
	started, ready bool
}

func (p *podView) judge(spec podspec.Container) containerView {
	c := containerView{Container: spec, previous: findContainer(p.Previous, spec)}
	for i := range p.State.Containers {
		instance := &p.State.Containers[i]
		if instance.Name != c.Name {
			continue
		}
		if c.newest != nil {
			c.older = instance
			break
		}
		c.newest = instance
	}
	c.progress = p.progressOf(&c)
	if c.progress == running && c.Kind != podspec.Ephemeral {
		verdicts := p.Verdicts[c.newest.ID]
		c.started = verdicts.Started(spec.Container)
		c.ready = verdicts.Ready(spec.Container) && c.Kind != podspec.Init
	}
	if c.Kind == podspec.Init && c.progress == succeeded {
		c.ready = true
	}
	return c
}

func (p *podView) progressOf(c *containerView) progress {
	_, expected := p.Waiting[c.Name]
	switch {
	case c.newest != nil && c.newest.Phase == nodekit.ContainerRunning:
		return running
	case c.Kind == podspec.Init && (p.initialized || c.Index < p.initsPassed):
		return succeeded
	case c.newest == nil, c.newest.Phase == nodekit.ContainerCreated && c.newest.RestartCount == 0 && c.older == nil:
		return notRun
	case c.newest.Phase != nodekit.ContainerExited:
		return restarting // Created and Unknown instances are replaced under any policy.
	case p.Ending:
	case c.Kind == podspec.Init && !c.newest.Failed() && !podstate.InNewestSandbox(p.State, c.newest):
		return notRun
	case expected, c.Restarts(p.Pod, c.newest), c.Kind == podspec.App && c.Outdated(c.newest):
		return restarting
	}
	if c.newest.Failed() || c.newest.Superseded { // What was to run again has not succeeded.
		return failed
	}
	return succeeded
}

// outcome is how a pod ends. Its phase is empty while that is open.
type outcome struct {
	phase v1.PodPhase
	Failure
}

// finalStatus returns the status that has already shown the pod as ended, if any.
func (p *podView) finalStatus() *v1.PodStatus {
	switch {
	case isTerminal(p.Previous.Phase):
		return p.Previous
	case isTerminal(p.Pod.Status.Phase):
		return &p.Pod.Status
	default:
		return nil
	}
}

func (p *podView) outcome() outcome {
	if final := p.finalStatus(); final != nil {
		return outcome{final.Phase, Failure{Reason: final.Reason, Message: final.Message}}
	}
	if p.Failure != nil {
		return outcome{v1.PodFailed, *p.Failure}
	}
	phase, open := v1.PodSucceeded, false
	for i := range p.containers {
		switch c := &p.containers[i]; {
		case c.Kind == podspec.Init && c.progress == failed:
			return outcome{phase: v1.PodFailed}
		case c.Kind == podspec.App && c.progress != succeeded:
			phase = v1.PodFailed
			open = open || c.progress != failed
		}
	}
	if open && (!p.Ending || p.anyRunning()) {
		return outcome{}
	}
	return outcome{phase: phase}
}

func (p *podView) setPhase(status *v1.PodStatus, end outcome) {
	switch {
	case end.phase == "":
		status.Phase = p.livePhase()
	case p.finalStatus() == nil && (p.Held || p.anyRunning()):
		status.Phase = cmp.Or(p.Previous.Phase, p.livePhase())
	default:
		status.Phase, status.Reason, status.Message = end.phase, end.Reason, end.Message
	}
}

// livePhase is the phase of a pod that has not ended.
func (p *podView) livePhase() v1.PodPhase {
	for i := range p.containers {
		c := &p.containers[i]
		if c.Kind != podspec.Ephemeral && c.progress == notRun {
			return v1.PodPending
		}
		if !p.initialized && c.holdsUpInitialization() {
			return v1.PodPending
		}
	}
	return v1.PodRunning
}

func (c *containerView) holdsUpInitialization() bool {
	if c.Kind == podspec.Init {
		return c.progress != succeeded
	}
	return c.Kind == podspec.Sidecar && !c.started
}

func (p *podView) anyRunning() bool {
	return slices.ContainsFunc(p.State.Containers, func(c nodekit.ContainerState) bool {
		return c.Phase == nodekit.ContainerRunning
	})
}

// anyAppExists reports whether an app container was ever made, in any sandbox.
func (p *podView) anyAppExists() bool {
	return slices.ContainsFunc(p.containers, func(c containerView) bool { return c.Kind == podspec.App && c.newest != nil })
}

// awaitedInitContainers names the init containers and sidecars that the first
// app container still waits for.
func (p *podView) awaitedInitContainers() []string {
	if p.anyAppExists() {
		return nil
	}
	return p.names((*containerView).holdsUpInitialization)
}

func (p *podView) names(match func(*containerView) bool) []string {
	var names []string
	for i := range p.containers {
		if c := &p.containers[i]; match(c) {
			names = append(names, c.Name)
		}
	}
	return names
}

func isTerminal(phase v1.PodPhase) bool {
	return phase == v1.PodSucceeded || phase == v1.PodFailed
}
