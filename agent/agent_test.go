package agent_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func newPod(name string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"team": "a"}},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main", Image: "app:1", Env: []v1.EnvVar{{Name: "A", Value: "1"}}}}},
	}
}

func setUp(change func(*agent.Builder)) agent.Options {
	return agent.Options{Setup: func(_ context.Context, b *agent.Builder) error {
		change(b)
		return nil
	}}
}

func TestVendorsHookRefusesAPod(t *testing.T) {
	node := agenttest.Start(t, agent.Options{Hooks: []nodekit.Hook{ownedOnly{}}})
	stray := newPod("stray")
	stray.Labels = nil
	node.Create(t, stray)
	node.Create(t, newPod("web"))
	check.Equal(t, "the reason", node.WaitPhase(t, "stray", v1.PodFailed).Reason, "Unowned")
	node.WaitReady(t, "web")
	check.Equal(t, "containers", len(node.Runtime.Containers()), 1)
	node.Delete(t, "web")
	check.Equal(t, "containers", len(node.Runtime.Containers()), 0)
}

func TestAgentsRunSideBySideAndInTurn(t *testing.T) {
	first, second := agenttest.Start(t, agent.Options{}), agenttest.Start(t, agent.Options{})
	first.Create(t, newPod("web"))
	second.Create(t, newPod("web"))
	second.WaitReady(t, "web")
	before := first.WaitReady(t, "web").ContainerStatuses[0].ContainerID

	rival, err := agent.New(t.Context(), first.Config, nil, agent.Options{Unprivileged: true})
	check.Must(t, err)
	check.Contains(t, "the error of a second agent on one root", fmt.Sprint(rival.Run(t.Context())), "another agent is running")
	check.Contains(t, "the wait for it", fmt.Sprint(rival.WaitUntilReady(t.Context())), "another agent is running")

	first.Restart(t)
	check.Equal(t, "the container", first.WaitReady(t, "web").ContainerStatuses[0].ContainerID, before)
}

// counter is a hook that notes how many variables a container has by its turn.
type counter string

func (c counter) HookName() string { return string(c) }

func (c counter) ConfigureContainer(_ context.Context, args nodekit.ContainerArgs) error {
	args.Options.Annotations[string(c)] = fmt.Sprint(len(args.Options.Env))
	return nil
}

// loudVolumes wraps the built-in hook.
type loudVolumes struct{ *volume.Manager }

func (v loudVolumes) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	args.Options.Annotations["wrapped"] = "yes"
	return v.Manager.ConfigureContainer(ctx, args)
}

func TestHooksGoWhereTheyArePut(t *testing.T) {
	node := agenttest.Start(t, setUp(func(b *agent.Builder) {
		b.AddHookBefore(agent.EnvHook, counter("before"))
		b.AddHookAfter(agent.EnvHook, counter("after"))
		b.ReplaceHook(agent.VolumeHook, loudVolumes{b.Hook(agent.VolumeHook).(*volume.Manager)})
		b.DropHook(agent.AllocationHook)
	}))
	pod := newPod("web")
	pod.Spec.NodeSelector = map[string]string{"only": "allocation minds"}
	node.Create(t, pod)
	node.WaitReady(t, "web")
	got := node.Runtime.Containers()[0].Config.Annotations
	check.Equal(t, "annotations", []string{got["before"], got["after"], got["wrapped"]}, []string{"0", "1", "yes"})
}

type misspelt struct{ ownedOnly }

func (misspelt) PreparPod(context.Context, nodekit.PodArgs) error { return nil }

type neverRun struct{ ownedOnly }

func (neverRun) Run(context.Context) {}

type hidingWrapper struct {
	ownedOnly
	inner *volume.Manager
}

func TestMistakesAreErrorsFromNew(t *testing.T) {
	move := func(b *agent.Builder, name, before string) {
		hook := b.Hook(name)
		b.DropHook(name)
		b.AddHookBefore(before, hook)
	}
	node := agenttest.New(t)
	for want, change := range map[string]func(*agent.Builder){
		`"env" must come before hook "volume"`:        func(b *agent.Builder) { move(b, agent.VolumeHook, agent.EnvHook) },
		`"cgroup" must come before hook "cpumanager"`: func(b *agent.Builder) { move(b, agent.CPUManagerHook, agent.CgroupHook) },
		`"volume" must come before hook "compat"`:     func(b *agent.Builder) { move(b, agent.CompatHook, agent.ObjectsHook) },
		`"memoryqos" needs hook "cgroup"`:             func(b *agent.Builder) { b.DropHook(agent.CgroupHook) },
		`"image" needs hook "objects"`:                func(b *agent.Builder) { b.DropHook(agent.ObjectsHook) },
		`there is no hook "volumes"`:                  func(b *agent.Builder) { b.AddHookAfter("volumes", ownedOnly{}) },
		`two hooks are named "env"`:                   func(b *agent.Builder) { b.AddHook(counter("env")) },
		"PreparPod, which would never be called":      func(b *agent.Builder) { b.AddHook(misspelt{}) },
		"Run, which would never be called":            func(b *agent.Builder) { b.AddHook(neverRun{}) },
		`a rule names hook "images"`:                  func(b *agent.Builder) { b.RequireOrder(agent.EnvHook, "images", "why") },
		"hides that it implements nodekit.Preparer": func(b *agent.Builder) {
			b.ReplaceHook(agent.VolumeHook, hidingWrapper{inner: b.Hook(agent.VolumeHook).(*volume.Manager)})
		},
		"a hook is nil": func(b *agent.Builder) { b.AddHook(nil) },
		`"mine" must come before hook "image": why`: func(b *agent.Builder) {
			b.AddHook(counter("mine"))
			b.RequireOrder("mine", agent.ImageHook, "why")
		},
	} {
		check.Contains(t, "the error", fmt.Sprint(node.TryStart(t, setUp(change))), want)
	}
}

type component func(context.Context) error

func (c component) Run(ctx context.Context) error { return c(ctx) }

func TestFailingComponentStopsTheAgent(t *testing.T) {
	broken := errors.New("broken")
	options := setUp(func(b *agent.Builder) { b.AddComponent(component(func(context.Context) error { return broken })) })
	options.Unprivileged = true
	made, err := agent.New(t.Context(), agenttest.New(t).Config, nil, options)
	check.Must(t, err)
	if err := made.Run(t.Context()); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
	check.Equal(t, "waiting for it", errors.Is(made.WaitUntilReady(t.Context()), broken), true)
	check.Equal(t, "its health", errors.Is(made.Healthy(), broken), true)
}

func TestRouteCollectorSourceAndAmendment(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check.Must(t, err)
	address := listener.Addr().(*net.TCPAddr)
	check.Must(t, listener.Close())
	critical := make(chan bool, 1)
	node := agenttest.Start(t, setUp(func(b *agent.Builder) {
		b.Server.Handle("GET /hello", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }))
		b.Server.Register("/metrics", prometheus.NewGauge(prometheus.GaugeOpts{Name: "vendor_gauge"}))
		b.Node.Amend(func(node *v1.Node) { node.Labels["example.com/rack"] = "7" })
		feed, err := b.Sources.NewFeed("vendor")
		check.Must(t, err)
		b.AddComponent(component(func(context.Context) error {
			pod := newPod("fed")
			pod.Spec.NodeSelector = map[string]string{"example.com/rack": "7"}
			err := feed.Replace(pod)
			for snapshot := range b.Pods.All() {
				critical <- nodekit.IsCritical(snapshot.Pod)
			}
			return err
		}))
	}), func(k *v1beta1.KubeletConfiguration) {
		k.EnableServer, k.Address, k.Port = new(true), "127.0.0.1", int32(address.Port)
		k.Authentication.Anonymous.Enabled, k.Authorization.Mode = new(true), v1beta1.KubeletAuthorizationModeAlwaysAllow
	})
	node.WaitReady(t, "fed")
	check.Equal(t, "critical", <-critical, false)

	client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}}
	for path, want := range map[string]string{"/hello": "hello", "/metrics": "vendor_gauge 0"} {
		response, err := client.Get("https://" + address.String() + path)
		check.Must(t, err)
		body, err := io.ReadAll(response.Body)
		check.Must(t, errors.Join(err, response.Body.Close()))
		check.Contains(t, path, string(body), want)
	}
}

// gate is a hook that opens a readiness gate.
type gate struct{}

func (gate) HookName() string { return "gate" }

func (gate) AmendStatus(args nodekit.StatusArgs) {
	args.Status.Conditions = append(args.Status.Conditions, v1.PodCondition{Type: "example.com/gate", Status: v1.ConditionTrue})
}

func TestHooksConditionOpensAReadinessGate(t *testing.T) {
	node := agenttest.Start(t, agent.Options{Hooks: []nodekit.Hook{gate{}}})
	pod := newPod("web")
	pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "example.com/gate"}}
	node.Create(t, pod)
	conditions := slices.Clone(node.WaitReady(t, "web").Conditions)
	check.Equal(t, "its conditions", len(slices.DeleteFunc(conditions, func(c v1.PodCondition) bool { return c.Type != "example.com/gate" })), 1)
}

// journal is an observer that notes each operation's end.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (*journal) Begin(ctx context.Context, _ nodekit.Operation) context.Context { return ctx }

func (j *journal) End(_ context.Context, op nodekit.Operation, result nodekit.OperationResult) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, fmt.Sprintf("%s %s hook=%s pod=%s container=%s failed=%t", op.Kind, op.Name, op.Hook, op.Pod.Name, op.Container, result.Err != nil))
}

func TestObserverSeesStepsHooksAndCalls(t *testing.T) {
	var j journal
	opts := setUp(func(b *agent.Builder) { b.DropHook(agent.PrefetchHook) }) // Else either hook may make the pull.
	opts.Observer, opts.Hooks = &j, []nodekit.Hook{ownedOnly{}}
	node := agenttest.Start(t, opts)
	stray := newPod("stray")
	stray.Labels = nil
	node.Create(t, stray)
	node.Create(t, newPod("web"))
	node.WaitPhase(t, "stray", v1.PodFailed)
	node.WaitReady(t, "web")
	node.Delete(t, "web")

	j.mu.Lock()
	defer j.mu.Unlock()
	for _, want := range []string{
		"Hook AdmitPod hook=owned-only pod=stray-test-node container= failed=true",
		"Step StartContainer hook= pod=web-test-node container=main failed=false",
		"Hook ConfigureContainer hook=image pod=web-test-node container=main failed=false",
		"CRI StartContainer hook= pod=web-test-node container=main failed=false",
		"CRI StreamContainers hook= pod=web-test-node container= failed=false",
		"Image Pull hook=image pod=web-test-node container=main failed=false",
		"CRI PullImage hook=image pod=web-test-node container=main failed=false",
	} {
		check.Contains(t, "the journal", strings.Join(j.lines, "\n"), want)
	}
}
