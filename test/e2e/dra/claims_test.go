//go:build e2e

package dra

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestSharedClaimOnBetaDriver(t *testing.T) {
	t.Parallel()
	d := startDriver(t, testbed.SharedNode(t), pluginConfig{Name: "beta.test", BetaOnly: true})
	c := newClaim(t, d, metav1.ObjectMeta{Name: "shared"}, "gadget-1")
	first := c.run(t, "first")
	first.WaitReady(t)
	second := c.run(t, "second")
	second.WaitReady(t)
	equal(t, "devices of the second pod", devicesIn(t, second, "main"), []string{"gadget-1"})
	equal(t, "calls to prepare", d.reached(beforePrepare, c.UID), 1)

	first.Delete(t)
	first.WaitGone(t)
	equal(t, "calls to unprepare while a user is left", d.reached(beforeUnprepare, c.UID), 0)
	second.Delete(t)
	d.waitUnprepared(t, c.UID)
}

func TestPodJoinsClaimDuringUnprepare(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet can start the pod on a claim that it is unpreparing")
	d := startDriver(t, testbed.SharedNode(t), pluginConfig{Name: "join.test"})
	c := newClaim(t, d, metav1.ObjectMeta{Name: "shared"}, "gadget-1")
	leaver := c.run(t, "leaver")
	leaver.WaitReady(t)
	resume := d.hold(t, beforeUnprepare)
	leaver.Delete(t)
	d.waitAt(t, beforeUnprepare, c.UID)

	joiner := c.run(t, "joiner")
	d.waitRecorded(t, joiner.UID)
	resume()
	joiner.WaitReady(t)
	leaver.WaitGone(t)
	equal(t, "devices", devicesIn(t, joiner, "main"), []string{"gadget-1"})
	equal(t, "prepared", d.hasPrepared(c.UID), true)
}

func TestHungDriverDelaysOnlyItsOwnPods(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	hung, sound := startDriver(t, node, pluginConfig{Name: "hung.test"}), startDriver(t, node, pluginConfig{Name: "sound.test"})
	resume := hung.hold(t, beforePrepare)
	stuck, claim := runWithClaim(t, hung, "stuck", "gadget-0")
	hung.waitAt(t, beforePrepare, claim)

	other, _ := runWithClaim(t, sound, "other", "gadget-0")
	other.WaitReady(t)
	equal(t, "sandboxes before the claim is prepared", len(node.Runtime.Sandboxes(t, stuck.UID)), 0)
	resume()
	stuck.WaitReady(t)
}

func TestUpgradeUsesTheNewerInstance(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	old := startDriver(t, node, pluginConfig{Name: "up.test", Instance: "old"})
	pod, claim := runWithClaim(t, old, "user", "gadget-0")
	pod.WaitReady(t)

	next := startDriver(t, node, pluginConfig{Name: "up.test", Instance: "new"})
	during, duringClaim := runWithClaim(t, next, "during", "gadget-1")
	during.WaitReady(t)
	equal(t, "calls to the new instance", next.reached(beforePrepare, duringClaim), 1)

	old.end(syscall.SIGTERM)
	pod.Delete(t)
	next.waitUnprepared(t, claim)
	equal(t, "calls to the old instance to unprepare", old.reached(beforeUnprepare, claim), 0)
}

func TestPodWaitsForItsDriver(t *testing.T) {
	t.Parallel()
	d := startDriver(t, testbed.SharedNode(t), pluginConfig{Name: "late.test"})
	d.end(syscall.SIGTERM)
	pod, _ := runWithClaim(t, d, "early", "gadget-0")
	if message := pod.WaitEvent(t, "FailedPrepareDynamicResources").Message; !strings.Contains(message, d.Name) {
		t.Errorf("the event does not name the driver: %s", message)
	}
	equal(t, "phase", pod.Get(t).Status.Phase, v1.PodPending)

	testbed.DiffersFromKubelet(t, "the kubelet tries again only after a minute")
	d.start(t)
	pod.WaitReady(t)
}

func TestRuntimeWithoutCDIStartsNothing(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet starts the container without its device")
	node := testbed.SharedNodeOn(t, testbed.Containerd16)
	pod, _ := runWithClaim(t, startDriver(t, node, pluginConfig{Name: "old.test"}), "user", "gadget-0")
	pod.WaitContainer(t, "main", "waiting for a runtime with CDI", func(s v1.ContainerStatus) bool {
		return s.State.Waiting != nil && strings.Contains(s.State.Waiting.Message, "too old for CDI")
	})
	equal(t, "containers", len(node.Runtime.Containers(t, pod.UID)), 0)

	output, err := node.Command(slices.Concat([]string{testbed.AgentBinary(t), "--check"}, node.Flags)...)
	if said := fmt.Sprint(output, err); err == nil || !strings.Contains(said, "/user: the container needs CDI device") {
		t.Errorf("--check says: %s", said)
	}
}
