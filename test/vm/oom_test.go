//go:build e2e

package vm

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"testing"

	v1 "k8s.io/api/core/v1"

	oomscenario "github.com/nodekit/nodekit/test/e2e/oom/scenario"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// checkMachineWideKill has the guest's kernel do what it does when the machine is out of
// memory. It chooses the largest process of any BestEffort pod.
func checkMachineWideKill(t *testing.T, node *testbed.Node) {
	spec := testbed.NewPod("victim", testbed.Shell("main", "dd if=/dev/zero bs=64M count=1 | sleep 3600"))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	victim := node.CreatePod(t, spec)
	cgroup := node.PodCgroup(victim.WaitReady(t))
	testbed.Eventually(t, "the victim to grow", func(context.Context) error {
		if usage, _ := strconv.Atoi(cgroup.Read(t, "memory.current")); usage < 64<<20 {
			return fmt.Errorf("it uses %d bytes", usage)
		}
		return nil
	})

	testbed.GuestShell(t, "echo f >/proc/sysrq-trigger")
	victim.WaitPhase(t, v1.PodFailed)
	if !testbed.IsKubelet() {
		check.Contains(t, "the pod's event", victim.WaitEvent(t, "ProcessOOMKilled").Message, "when the machine ran out")
	}
	want := regexp.MustCompile(`^System OOM encountered, victim process: dd, pid: \d+$`)
	testbed.Eventually(t, "one event about the Node", func(context.Context) error {
		if got := oomscenario.SystemOOMs(t, node); len(got) != 1 || !want.MatchString(got[0]) {
			return fmt.Errorf("it has %q", got)
		}
		return nil
	})
}
