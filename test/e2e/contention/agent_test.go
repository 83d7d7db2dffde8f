//go:build e2e

// Package contention tests node/contention on the host's kernel, in the agent and alone.
package contention

import (
	"strings"
	"syscall"
	"testing"

	"github.com/nodekit/nodekit/test/e2e/contention/scenario"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestEveryCause(t *testing.T) {
	t.Parallel()
	scenario.Run(t, false)
}

func TestOffByDefault(t *testing.T) {
	t.Parallel()
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{})
	if maps := scenario.Descriptors(t, node.AgentPID(), "map_id"); len(maps) > 0 {
		t.Errorf("the agent has the eBPF maps %v", maps)
	}
}

// It is not parallel, because it hides the BTF from the whole bed.
func TestAgentRunsOnWithoutBTF(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet has no --contention")
	check.Must(t, syscall.Mount("tmpfs", "/sys/kernel/btf", "tmpfs", 0, ""))
	t.Cleanup(func() { check.Must(t, syscall.Unmount("/sys/kernel/btf", syscall.MNT_DETACH)) })

	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Flags: []string{"--contention"}})
	node.CreatePod(t, testbed.NewPod("plain", testbed.Idle("main"))).WaitReady(t)
	if log := node.AgentLog(t); !strings.Contains(log, "Going on without --contention") || !strings.Contains(log, "CONFIG_DEBUG_INFO_BTF") {
		t.Errorf("the log does not say what is missing:\n%s", log)
	}
}
