//go:build e2e

package dra

import (
	"os"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// TestNothingLeaksAfterAKill has two pods at each step. One is deleted by force
// while the victim is dead, and the other is not.
func TestNothingLeaksAfterAKill(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet retries and sweeps only once a minute")
	for _, victim := range []string{"agent", "driver"} {
		t.Run(victim, func(t *testing.T) {
			t.Parallel()
			node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
			d := startDriver(t, node, pluginConfig{Name: "kill.test"})
			kill, revive := func() { node.KillAgent(t) }, func() { node.StartAgent(t) }
			if victim == "driver" {
				kill, revive = func() { d.end(syscall.SIGKILL) }, func() { d.start(t) }
			}
			for _, s := range []step{beforePrepare, afterPrepare, beforeUnprepare, afterUnprepare} {
				preparing := s == beforePrepare || s == afterPrepare
				resume := d.hold(t, s)
				forced, forcedClaim := runWithClaim(t, d, "forced-"+string(s), "gadget-0")
				kept, keptClaim := runWithClaim(t, d, "kept-"+string(s), "gadget-1")
				if !preparing {
					for _, pod := range []*testbed.Pod{forced, kept} {
						pod.WaitReady(t)
						pod.Delete(t)
					}
				}
				d.waitAt(t, s, forcedClaim)
				d.waitAt(t, s, keptClaim)
				kill()
				forced.DeleteWithGrace(t, 0)
				resume()
				revive()

				if preparing {
					kept.WaitReady(t)
					equal(t, "devices after a kill "+string(s), devicesIn(t, kept, "main"), []string{"gadget-1"})
					kept.Delete(t)
				}
				kept.WaitGone(t)
				d.waitUnprepared(t, forcedClaim)
				d.waitUnprepared(t, keptClaim)
			}
		})
	}
}

func TestRestartNeedsNoDriverButRebootPreparesAgain(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet can trust its record after a reboot")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	d := startDriver(t, node, pluginConfig{Name: "boot.test"})
	pod, claim := runWithClaim(t, d, "user", "gadget-0")
	pod.WaitReady(t)

	node.KillAgent(t)
	d.end(syscall.SIGKILL)
	killContainer(t, node, pod)
	node.StartAgent(t)
	waitRestarted(t, pod)
	equal(t, "devices after a restart without the driver", devicesIn(t, pod, "main"), []string{"gadget-0"})

	node.KillAgent(t)
	for _, sandbox := range node.Runtime.Sandboxes(t, pod.UID) {
		_, err := node.Runtime.CRI.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.GetId()})
		check.Must(t, err)
	}
	check.Must(t, os.Remove(d.specPath(claim)))
	node.StartAgent(t)
	d.start(t)
	pod.WaitContainer(t, "main", "running after the reboot", func(s v1.ContainerStatus) bool { return s.RestartCount > 1 && s.State.Running != nil })
	equal(t, "devices after the reboot", devicesIn(t, pod, "main"), []string{"gadget-0"})
	equal(t, "calls to prepare", d.reached(beforePrepare, claim), 2)
}

// TestClaimsSurviveASwitchOfAgents has each agent restart a container with the
// devices that the other prepared, and then unprepare them.
func TestClaimsSurviveASwitchOfAgents(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	node.StartKubelet(t)
	node.WaitReady(t)
	d := startDriver(t, node, pluginConfig{Name: "switch.test"})
	start := func(name, device string) (*testbed.Pod, types.UID) {
		pod, claim := runWithClaim(t, d, name, device)
		pod.WaitReady(t)
		return pod, claim
	}
	takeOver := func(pod *testbed.Pod, claim types.UID, device string) {
		killContainer(t, node, pod)
		waitRestarted(t, pod)
		equal(t, "devices of "+pod.Name, devicesIn(t, pod, "main"), []string{device})
		equal(t, "calls to prepare for "+pod.Name, d.reached(beforePrepare, claim), 1)
		equal(t, "calls to unprepare for "+pod.Name, d.reached(beforeUnprepare, claim), 0)
		pod.Delete(t)
		d.waitUnprepared(t, claim)
	}
	kubelets, kubeletsClaim := start("kubelets", "gadget-0")
	both, bothClaim := start("both", "gadget-1")

	node.StopAgent(t)
	node.StartAgent(t)
	takeOver(kubelets, kubeletsClaim, "gadget-0")
	agents, agentsClaim := start("agents", "gadget-2")

	node.StopAgent(t)
	node.StartKubelet(t)
	takeOver(agents, agentsClaim, "gadget-2")
	equal(t, "restarts of the pod that saw both switches", testbed.ContainerStatus(both.Get(t), "main").RestartCount, 0)
	takeOver(both, bothClaim, "gadget-1")
}
