package lifecycle_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// program is what a simulated container does. The zero value runs until it is
// signalled, and then exits at once with 0.
type program struct {
	runFor     time.Duration // 0 is for ever
	code       int32
	stopDelay  time.Duration
	startError bool
}

// sim is a runtime that runs no processes. It keeps a timeline of what happens,
// and notes each breach of the Runtime contract or of a pod's safety.
type sim struct {
	born time.Time
	// programs, keyed by image, and the hooks below are set before the first call.
	programs map[string]program
	// before runs ahead of each call. It may delay it, or fail it with no effect.
	before func(ctx context.Context, call string, uid types.UID) error
	// after may turn a call that had its effect into an error.
	after func(call string) error
	// delays says when an event is delivered: never, once or several times.
	delays func() []time.Duration

	mu       sync.Mutex
	pods     map[types.UID]*simPod
	owners   map[string]types.UID // of sandboxes and containers
	exited   map[nodekit.ContainerID]chan struct{}
	report   func(lifecycle.Report)
	partial  bool
	unwell   map[string]bool // commands that fail
	timeline []string
	breaches []string
	calls    map[string]int
	runs     map[string]int // by container name
}

type simPod struct {
	lifecycle.FoundPod
	sandboxes  []nodekit.SandboxState
	containers []nodekit.ContainerState
}

const relistPeriod = 30 * time.Second

func newSim() *sim {
	return &sim{
		born: time.Now(), programs: map[string]program{},
		before: func(context.Context, string, types.UID) error { return nil },
		after:  func(string) error { return nil },
		delays: func() []time.Duration { return []time.Duration{0} },
		pods:   map[types.UID]*simPod{}, owners: map[string]types.UID{}, exited: map[nodekit.ContainerID]chan struct{}{},
		unwell: map[string]bool{}, calls: map[string]int{}, runs: map[string]int{},
	}
}

func (s *sim) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *sim) note(format string, args ...any) {
	s.timeline = append(s.timeline, fmt.Sprintf("%v ", time.Since(s.born))+fmt.Sprintf(format, args...))
}

func (s *sim) breach(format string, args ...any) {
	s.breaches = append(s.breaches, fmt.Sprintf(format, args...))
}

// call runs an effect between the fault hooks.
func (s *sim) call(ctx context.Context, name string, uid types.UID, effect func(*simPod) error) error {
	if err := cmp.Or(s.before(ctx, name, uid), ctx.Err()); err != nil {
		return err
	}
	var err error
	s.locked(func() {
		s.calls[name]++
		err = effect(cmp.Or(s.pods[uid], &simPod{}))
	})
	return cmp.Or(err, s.after(name))
}

func (s *sim) owner(id string) (uid types.UID) {
	s.locked(func() { uid = s.owners[id] })
	return uid
}

func (s *sim) newID(uid types.UID) string {
	id := fmt.Sprint("id", len(s.owners))
	s.owners[id] = uid
	return id
}

func (p *simPod) container(id nodekit.ContainerID) *nodekit.ContainerState {
	for i := range p.containers {
		if p.containers[i].ID == id {
			return &p.containers[i]
		}
	}
	return &nodekit.ContainerState{Phase: nodekit.ContainerExited}
}

func (s *sim) announce(uid types.UID) {
	for _, delay := range s.delays() {
		time.AfterFunc(delay, func() {
			s.locked(func() {
				if s.report != nil {
					s.report(lifecycle.Report{Changed: []types.UID{uid}})
				}
			})
		})
	}
}

func alive(c *nodekit.ContainerState) bool {
	return c.Phase == nodekit.ContainerRunning || c.Phase == nodekit.ContainerUnknown
}

func (s *sim) exit(id nodekit.ContainerID, code int32) {
	uid := s.owners[id.ID]
	if c := cmp.Or(s.pods[uid], &simPod{}).container(id); alive(c) {
		c.Phase, c.ExitCode, c.FinishedAt = nodekit.ContainerExited, code, time.Now()
		close(s.exited[id])
		s.note("exit %s %d", c.Name, code)
		s.announce(uid)
	}
}

func (s *sim) Watch(ctx context.Context, report func(lifecycle.Report)) error {
	defer s.locked(func() { s.report = nil })
	for first := true; ctx.Err() == nil; first = false {
		s.locked(func() {
			s.report = report
			r := lifecycle.Report{Partial: s.partial}
			for uid, p := range s.pods {
				r.Found = append(r.Found, p.FoundPod)
				if !first {
					r.Changed = append(r.Changed, uid)
				}
			}
			report(r)
		})
		_ = pause(ctx, relistPeriod)
	}
	return nil
}

func (s *sim) ObservePod(ctx context.Context, uid types.UID) (*nodekit.PodState, error) {
	state := &nodekit.PodState{}
	err := s.call(ctx, "observe", uid, func(p *simPod) error {
		state.Sandboxes, state.Containers = slices.Clone(p.sandboxes), slices.Clone(p.containers)
		if state.ReadySandbox() != nil {
			state.IPs = []netip.Addr{netip.MustParseAddr("127.0.0.9")}
		}
		return nil
	})
	// The answer may be out of date by the time that it arrives.
	return state, cmp.Or(err, s.before(ctx, "observed", uid))
}

func (s *sim) RunSandbox(ctx context.Context, spec lifecycle.SandboxSpec) error {
	pod := spec.Pod
	return s.call(ctx, "run sandbox", pod.UID, func(p *simPod) error {
		if slices.ContainsFunc(p.sandboxes, func(other nodekit.SandboxState) bool { return other.Ready || other.Attempt >= spec.Attempt }) {
			s.breach("sandbox %d of %s is run beside %v", spec.Attempt, pod.Name, p.sandboxes)
		}
		p.FoundPod = lifecycle.FoundPod{UID: pod.UID, Namespace: pod.Namespace, Name: pod.Name, Source: nodekit.PodSource(pod.Annotations[nodekit.SourceAnnotation])}
		p.sandboxes = slices.Insert(p.sandboxes, 0, nodekit.SandboxState{
			ID: nodekit.SandboxID(s.newID(pod.UID)), Attempt: spec.Attempt, Ready: true, HostNetwork: pod.Spec.HostNetwork,
		})
		s.pods[pod.UID] = p
		s.note("sandbox %s", pod.UID)
		return nil
	})
}

func (s *sim) StopSandbox(ctx context.Context, id nodekit.SandboxID) error {
	return s.call(ctx, "stop sandbox", s.owner(string(id)), func(p *simPod) error {
		for i := range p.containers {
			if c := &p.containers[i]; c.Sandbox == id && alive(c) {
				s.breach("sandbox is stopped under %s", c.Name)
			}
		}
		for i := range p.sandboxes {
			if p.sandboxes[i].ID == id {
				p.sandboxes[i].Ready = false
				s.note("unsandbox %s", p.UID)
			}
		}
		return nil
	})
}

func (s *sim) CreateContainer(ctx context.Context, spec lifecycle.ContainerSpec) (id nodekit.ContainerID, err error) {
	uid, c := spec.Sandbox.Pod.UID, spec.Container
	err = s.call(ctx, "create", uid, func(p *simPod) error {
		if slices.ContainsFunc(p.containers, func(other nodekit.ContainerState) bool {
			return other.Name == c.Name && other.RestartCount >= spec.RestartCount
		}) {
			s.breach("%s is made with restart count %d, which is taken", c.Name, spec.RestartCount)
		}
		id = nodekit.ContainerID{Runtime: "sim", ID: s.newID(uid)}
		s.exited[id] = make(chan struct{})
		p.containers = slices.Insert(p.containers, 0, nodekit.ContainerState{
			ID: id, Name: c.Name, Sandbox: spec.SandboxID, Phase: nodekit.ContainerCreated,
			RestartCount: spec.RestartCount, SpecHash: nodekit.ContainerHash(c), Image: spec.Options.Image.Ref,
		})
		if spec.Target.ID != "" {
			s.note("target %s", p.container(spec.Target).Name)
		}
		return nil
	})
	return id, err
}

func (s *sim) StartContainer(ctx context.Context, id nodekit.ContainerID) error {
	return s.call(ctx, "start", s.owner(id.ID), func(p *simPod) error {
		c := p.container(id)
		if c.Phase != nodekit.ContainerCreated {
			s.breach("%s is started while %s", id, c.Phase)
		}
		if slices.ContainsFunc(p.containers, func(other nodekit.ContainerState) bool { return other.Name == c.Name && alive(&other) }) {
			s.breach("two instances of %s run", c.Name)
		}
		if !slices.ContainsFunc(p.sandboxes, func(b nodekit.SandboxState) bool { return b.ID == c.Sandbox && b.Ready }) {
			return errors.New("the sandbox is not ready")
		}
		run := s.programs[c.Image]
		c.Phase, c.StartedAt = nodekit.ContainerRunning, time.Now()
		s.note("start %s", c.Name)
		s.runs[c.Name]++
		if run.startError {
			s.exit(id, 128)
			return errors.New("no such file")
		}
		if run.runFor > 0 {
			time.AfterFunc(run.runFor, func() { s.locked(func() { s.exit(id, run.code) }) })
		}
		return nil
	})
}

func (s *sim) StopContainer(ctx context.Context, id nodekit.ContainerID, grace time.Duration) error {
	var exited chan struct{}
	if err := s.call(ctx, "stop", s.owner(id.ID), func(p *simPod) error {
		if c := p.container(id); alive(c) {
			exited = s.exited[id]
			s.note("signal %s, grace %v", c.Name, grace)
			time.AfterFunc(s.programs[c.Image].stopDelay, func() { s.locked(func() { s.exit(id, 0) }) })
		}
		return nil
	}); err != nil || exited == nil {
		return err
	}
	select {
	case <-exited:
	case <-time.After(grace):
		s.locked(func() { s.exit(id, 137) })
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

func (s *sim) RemoveGarbage(ctx context.Context, garbage lifecycle.Garbage) error {
	return s.call(ctx, "remove", garbage.UID, func(p *simPod) error {
		p.containers = slices.DeleteFunc(p.containers, func(c nodekit.ContainerState) bool {
			doomed := slices.Contains(garbage.Containers, c.ID) || slices.Contains(garbage.Sandboxes, c.Sandbox)
			if doomed && alive(&c) {
				s.breach("%s is removed while it runs", c.Name)
			}
			return doomed
		})
		p.sandboxes = slices.DeleteFunc(p.sandboxes, func(b nodekit.SandboxState) bool { return slices.Contains(garbage.Sandboxes, b.ID) })
		if len(p.sandboxes)+len(p.containers) == 0 {
			delete(s.pods, garbage.UID)
		}
		return nil
	})
}

// Exec knows "sleep <duration>" and "check <name>", which fails while that name
// is unwell. Only sleeps go into the timeline.
// runtimeItself, if unwell, answers no exec.
const runtimeItself = "the runtime"

func (s *sim) Exec(ctx context.Context, _ nodekit.ContainerID, command []string) (result nodekit.ExecResult, err error) {
	var away bool
	s.locked(func() { away = s.unwell[runtimeItself] })
	if away {
		return result, nodekit.ErrRuntimeUnavailable
	}
	if command[0] == "check" {
		s.locked(func() {
			if s.unwell[command[1]] {
				result = nodekit.ExecResult{ExitCode: 1, Output: []byte("unwell")}
			}
		})
		return result, nil
	}
	s.locked(func() { s.note("exec %s", strings.Join(command, " ")) })
	d, err := time.ParseDuration(command[1])
	return result, cmp.Or(err, pause(ctx, d))
}

// tamper changes a pod from outside, and sends the event for that.
func (s *sim) tamper(pod *v1.Pod, change func(*simPod)) {
	s.locked(func() {
		if p := s.pods[pod.UID]; p != nil {
			change(p)
			s.announce(pod.UID)
		}
	})
}

// tamperWith changes the newest instance of a container.
func (s *sim) tamperWith(pod *v1.Pod, name string, change func(*simPod, *nodekit.ContainerState)) {
	s.tamper(pod, func(p *simPod) {
		if i := slices.IndexFunc(p.containers, func(c nodekit.ContainerState) bool { return c.Name == name }); i >= 0 {
			change(p, &p.containers[i])
		}
	})
}

func (s *sim) crash(pod *v1.Pod, name string, code int32) {
	s.tamperWith(pod, name, func(_ *simPod, c *nodekit.ContainerState) { s.exit(c.ID, code) })
}

func (s *sim) killSandbox(pod *v1.Pod) {
	s.tamper(pod, func(p *simPod) { p.sandboxes[0].Ready = false })
}

// vanish removes every instance of a container, as "crictl rm -f" would.
func (s *sim) vanish(pod *v1.Pod, name string) {
	s.tamperWith(pod, name, func(p *simPod, c *nodekit.ContainerState) {
		s.exit(c.ID, 137)
		p.containers = slices.DeleteFunc(p.containers, func(c nodekit.ContainerState) bool { return c.Name == name })
	})
}

// loseExit ends a container, and shows it as never started, as containerd does if
// it dies in the middle of a start.
func (s *sim) loseExit(pod *v1.Pod, name string) {
	s.tamperWith(pod, name, func(_ *simPod, c *nodekit.ContainerState) {
		if alive(c) {
			s.exit(c.ID, 0)
			c.Phase, c.StartedAt, c.FinishedAt = nodekit.ContainerCreated, time.Time{}, time.Time{}
		}
	})
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
