package agenttest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/testr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/store"
)

// NodeName is that of every [Node]. As with static pods, a pod's name on the node ends in it.
const NodeName = "test-node"

// A Node is an unprivileged agent on a fake runtime. Its methods are for the test's goroutine.
type Node struct {
	// Runtime shows what the agent has asked for, and makes containers exit or fail.
	// It can pull any image.
	Runtime *critest.Runtime
	// Config is the agent's. Its directories go when the test ends.
	Config *config.Config

	opts   agent.Options
	wanted []*v1.Pod
	// These belong to the agent that runs now.
	pods *store.Store
	feed *source.Feed
	stop func()
}

// Start runs an agent until the test ends, and waits until it is ready. The agent opens
// no port and evicts for no threshold, unless an edit of its configuration says so.
func Start(t testing.TB, opts agent.Options, edits ...func(*v1beta1.KubeletConfiguration)) *Node {
	t.Helper()
	n := New(t, edits...)
	if err := n.TryStart(t, opts); err != nil {
		t.Fatalf("starting the agent: %v", err)
	}
	return n
}

// New returns a node on which no agent runs yet.
func New(t testing.TB, edits ...func(*v1beta1.KubeletConfiguration)) *Node {
	t.Helper()
	dir, err := os.MkdirTemp("", "node") // That of t.TempDir can be too long for a socket.
	if err != nil {
		t.Fatal(err)
	}
	n := &Node{Runtime: critest.Start(critest.Options{}), stop: func() {}}
	t.Cleanup(func() {
		n.stop()
		n.Runtime.Close()
		if err := os.RemoveAll(dir); err != nil {
			t.Error(err)
		}
	})
	endpoint, err := n.Runtime.Listen("unix", filepath.Join(dir, "cri.sock"))
	if err != nil {
		t.Fatal(err)
	}
	kubelet := &v1beta1.KubeletConfiguration{
		ContainerRuntimeEndpoint: endpoint,
		PodLogsDir:               filepath.Join(dir, "logs"),
		ResolverConfig:           new(""),
		EnableServer:             new(false),
		HealthzPort:              new(int32(0)),
		EvictionHard:             map[string]string{},
		// Image collection would go by the disk of the machine that runs the test.
		ImageGCHighThresholdPercent: new(int32(100)),
	}
	for _, edit := range edits {
		edit(kubelet)
	}
	if n.Config, _, err = config.New(kubelet, config.Node{Name: NodeName, RootDir: filepath.Join(dir, "root")}); err != nil {
		t.Fatal(err)
	}
	return n
}

// TryStart stops the node's agent, if it has one, and starts another, which finds the
// pods running. It returns the error of an agent that can't be made or doesn't get ready.
func (n *Node) TryStart(t testing.TB, opts agent.Options) error {
	t.Helper()
	n.stop()
	n.opts = opts
	opts.Unprivileged = true
	opts.Setup = n.setUp

	// Not the test's context, which ends before the node's cleanup can stop the agent in order.
	ctx, cancel := context.WithCancel(logr.NewContext(context.Background(), testr.NewWithInterface(t, testr.Options{})))
	made, err := agent.New(ctx, n.Config, nil, opts)
	if err != nil {
		cancel()
		return err
	}
	done := make(chan error, 1)
	go func() { done <- made.Run(ctx) }()
	readyCtx, cancelReady := context.WithTimeout(ctx, timeout)
	defer cancelReady()
	if err := made.WaitUntilReady(readyCtx); err != nil {
		cancel()
		<-done
		return err
	}
	n.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("the agent failed: %v", err)
		}
	})
	return nil
}

func (n *Node) setUp(ctx context.Context, b *agent.Builder) (err error) {
	n.pods = b.Pods
	if n.feed, err = b.Sources.NewFeed("agenttest"); err != nil {
		return err
	}
	b.OnStart(func(context.Context) error { return n.feed.Replace(n.wanted...) })
	if n.opts.Setup == nil {
		return nil
	}
	return n.opts.Setup(ctx, b)
}

// Restart replaces the agent with one that has the same options. A hook that keeps state
// in memory should be made anew, in Options.Setup.
func (n *Node) Restart(t testing.TB) {
	t.Helper()
	if err := n.TryStart(t, n.opts); err != nil {
		t.Fatalf("restarting the agent: %v", err)
	}
}

// Create gives the node a pod, which is defaulted and validated like a manifest.
func (n *Node) Create(t testing.TB, pod *v1.Pod) {
	t.Helper()
	n.wanted = append(n.wanted, pod.DeepCopy())
	if n.feed == nil {
		return // The first agent will find it.
	}
	if err := n.feed.Replace(n.wanted...); err != nil {
		t.Fatal(err)
	}
}

// Delete takes a pod away, and waits until nothing of it is left.
func (n *Node) Delete(t testing.TB, name string) {
	t.Helper()
	i := slices.IndexFunc(n.wanted, func(pod *v1.Pod) bool { return pod.Name == name })
	if i < 0 {
		t.Fatalf("no pod named %s was created", name)
	}
	n.wanted = slices.Delete(n.wanted, i, i+1)
	if err := n.feed.Replace(n.wanted...); err != nil {
		t.Fatal(err)
	}
	n.await(t, name, "gone", func(s *nodekit.PodSnapshot) bool { return s == nil })
}

// Wait returns the status of the pod of that name, from any source, once the condition
// holds. What completes the phrase "waiting for the pod to be".
func (n *Node) Wait(t testing.TB, name, what string, holds func(*v1.PodStatus) bool) *v1.PodStatus {
	t.Helper()
	return n.await(t, name, what, func(s *nodekit.PodSnapshot) bool { return s != nil && s.Status != nil && holds(s.Status) }).Status
}

// WaitPhase is [Node.Wait] for a phase.
func (n *Node) WaitPhase(t testing.TB, name string, phase v1.PodPhase) *v1.PodStatus {
	t.Helper()
	return n.Wait(t, name, string(phase), func(s *v1.PodStatus) bool { return s.Phase == phase })
}

// WaitReady is [Node.Wait] for the condition Ready.
func (n *Node) WaitReady(t testing.TB, name string) *v1.PodStatus {
	t.Helper()
	isReady := func(c v1.PodCondition) bool { return c.Type == v1.PodReady && c.Status == v1.ConditionTrue }
	return n.Wait(t, name, "ready", func(s *v1.PodStatus) bool { return slices.ContainsFunc(s.Conditions, isReady) })
}

func (n *Node) await(t testing.TB, name, what string, holds func(*nodekit.PodSnapshot) bool) *nodekit.PodSnapshot {
	t.Helper()
	changed := make(chan struct{}, 1)
	defer n.pods.Subscribe(func(_, _ *nodekit.PodSnapshot) { background.Notify(changed) })()
	expired := time.After(timeout)
	for {
		snapshot := n.find(name)
		if holds(snapshot) {
			return snapshot
		}
		select {
		case <-changed:
		case <-expired:
			seen := "the node has no such pod"
			if snapshot != nil {
				seen = fmt.Sprint("its status is ", snapshot.Status)
			}
			t.Fatalf("waiting for pod %s to be %s: %s", name, what, seen)
		}
	}
}

func (n *Node) find(name string) *nodekit.PodSnapshot {
	for snapshot := range n.pods.All() {
		if snapshot.Pod.Name == name+"-"+NodeName {
			return snapshot
		}
	}
	return nil
}
