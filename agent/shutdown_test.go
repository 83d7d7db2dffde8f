package agent_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestShutDownAndResumeByCalls(t *testing.T) {
	const manifest = "{apiVersion: v1, kind: Pod, metadata: {name: etcd}, spec: {containers: [{name: main, image: 'app:1'}]}}"
	dir := t.TempDir()
	check.Must(t, os.WriteFile(filepath.Join(dir, "etcd.yaml"), []byte(manifest), 0o600))
	var parts *agent.Builder
	node := agenttest.Start(t, setUp(func(b *agent.Builder) { parts = b }), func(c *v1beta1.KubeletConfiguration) { c.StaticPodPath = dir })
	node.Create(t, newPod("web"))
	node.WaitReady(t, "web")
	first := node.WaitReady(t, "etcd").ContainerStatuses[0].ContainerID

	check.Must(t, parts.Shutdown.ShutDown(t.Context()))
	for snapshot := range parts.Pods.All() {
		check.Equal(t, snapshot.Pod.Name, []string{string(snapshot.Status.Phase), snapshot.Status.Reason}, []string{"Failed", "Terminated"})
	}
	node.Create(t, newPod("late"))
	check.Equal(t, "the reason for a new pod", node.WaitPhase(t, "late", v1.PodFailed).Reason, "NodeShutdown")

	parts.Shutdown.Resume()
	check.Must(t, parts.Node.AwaitReady(t.Context()))
	node.Wait(t, "etcd", "to run again", func(s *v1.PodStatus) bool {
		return s.Phase == v1.PodRunning && s.ContainerStatuses[0].ContainerID != first
	})
	node.WaitPhase(t, "web", v1.PodFailed)
}

// slowCleaner tells when a pod's clean-up has begun, and fails it the first time.
type slowCleaner struct{ began chan struct{} }

func (slowCleaner) HookName() string { return "slow" }

func (c slowCleaner) CleanUpPod(context.Context, nodekit.EndArgs) error {
	select {
	case <-c.began:
		return nil
	default:
		close(c.began)
		return errors.New("not yet")
	}
}

func TestStoppedAgentFinishesAShutdown(t *testing.T) {
	cleaner := slowCleaner{make(chan struct{})}
	var parts *agent.Builder
	options := setUp(func(b *agent.Builder) { parts = b })
	options.Hooks = []nodekit.Hook{cleaner}
	node := agenttest.Start(t, options)
	node.Create(t, newPod("web"))
	node.WaitReady(t, "web")

	result := make(chan error)
	go func(first *agent.Builder) { result <- first.Shutdown.ShutDown(t.Context()) }(parts)
	<-cleaner.began
	node.Restart(t)
	check.Must(t, <-result)
}
