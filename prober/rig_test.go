package prober_test

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/prober"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	uid = types.UID("uid")
	s   = time.Second
	ms  = time.Millisecond
)

var loopback = netip.MustParseAddr("127.0.0.1")

// outcome is what a scripted probe does.
type outcome string

const (
	pass  outcome = "pass"
	fail  outcome = "fail"
	fault outcome = "fault"
	hang  outcome = "hang"
)

type execFunc func(context.Context, nodekit.ContainerID, []string) (nodekit.ExecResult, error)

func (f execFunc) Exec(ctx context.Context, id nodekit.ContainerID, command []string) (nodekit.ExecResult, error) {
	return f(ctx, id, command)
}

// rig runs a manager in a synctest bubble. Its probes are commands, each the name
// of a script: a list of outcomes whose last repeats.
type rig struct {
	*prober.Manager
	stop  func()
	began time.Time

	mu       sync.Mutex
	scripts  map[string][]outcome
	attempts map[string][]time.Duration // by script, since began
	events   []string
	changes  []time.Duration
}

func newRig(t *testing.T, edits ...func(*prober.Options)) *rig {
	r := &rig{began: time.Now(), scripts: map[string][]outcome{}, attempts: map[string][]time.Duration{}}
	options := prober.Options{Execer: r, Recorder: r, OnChange: func(types.UID) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.changes = append(r.changes, time.Since(r.began))
	}}
	for _, edit := range edits {
		edit(&options)
	}
	r.Manager, r.stop = start(t, options)
	return r
}

// start runs a manager until stop is called or the test ends.
func start(t testing.TB, options prober.Options) (m *prober.Manager, stop func()) {
	m, err := prober.New(options)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := m.Run(ctx); err != nil {
			t.Errorf("Run: %v", err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return m, stop
}

// Update fails the test if the manager refuses the target.
func (r *rig) Update(target prober.Target) {
	if err := r.Manager.Update(target); err != nil {
		panic(err)
	}
}

func (r *rig) script(name string, outcomes ...outcome) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.scripts[name] = outcomes
}

func (r *rig) Exec(ctx context.Context, _ nodekit.ContainerID, command []string) (nodekit.ExecResult, error) {
	name := command[0]
	r.mu.Lock()
	r.attempts[name] = append(r.attempts[name], time.Since(r.began))
	next := pass
	if script := r.scripts[name]; len(script) > 0 {
		next, r.scripts[name] = script[0], script[min(1, len(script)-1):]
	}
	r.mu.Unlock()
	switch next {
	case fail:
		return nodekit.ExecResult{ExitCode: 1, Output: []byte("unwell")}, nil
	case fault:
		return nodekit.ExecResult{}, errors.New("runtime fault")
	case hang:
		<-ctx.Done()
		return nodekit.ExecResult{}, ctx.Err()
	default:
		return nodekit.ExecResult{}, nil
	}
}

func (r *rig) Event(object runtime.Object, eventType, reason, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, object.(*v1.ObjectReference).FieldPath+" "+eventType+" "+reason+": "+message)
}

// until lets the bubble's time pass, and all that is due by then happen.
func (r *rig) until(since time.Duration) {
	time.Sleep(time.Until(r.began.Add(since)))
	synctest.Wait()
}

func (r *rig) tried(name string) []time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.attempts[name])
}

func (r *rig) recorded() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.events)
}

func (r *rig) announced() []time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.changes)
}

func (r *rig) verdicts(instance string) nodekit.ContainerVerdicts {
	return r.Verdicts(uid)[id(instance)]
}

// scripted returns the probe with the named script as its command.
func scripted(name string, probe v1.Probe) *v1.Probe {
	probe.Exec = &v1.ExecAction{Command: []string{name}}
	return &probe
}

func id(instance string) nodekit.ContainerID {
	return nodekit.ContainerID{Runtime: "test", ID: instance}
}

// running is a pod whose one container, named main, has just started.
func running(instance string, c v1.Container) prober.Target {
	c.Name = "main"
	return prober.Target{
		Pod: &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: uid},
			Spec:       v1.PodSpec{Containers: []v1.Container{c}},
		},
		State: &nodekit.PodState{
			IPs:        []netip.Addr{loopback},
			Containers: []nodekit.ContainerState{{ID: id(instance), Name: c.Name, Phase: nodekit.ContainerRunning, StartedAt: time.Now()}},
		},
	}
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func times(at ...time.Duration) []time.Duration { return at }
