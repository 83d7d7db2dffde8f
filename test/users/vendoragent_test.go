//go:build e2e

package users

import (
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestVendorAgent(t *testing.T) {
	t.Parallel()
	agent := build(t, "vendoragent")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	node.StartAgentBinary(t, agent)
	node.WaitReady(t)

	t.Run("its hook refuses a pod", func(t *testing.T) {
		status := node.CreatePod(t, testbed.NewPod("stray", testbed.Idle("main"))).WaitPhase(t, v1.PodFailed).Status
		check.Equal(t, "the reason", status.Reason, "Unowned")
		check.Contains(t, "the message", status.Message, "example.com/team")
	})

	t.Run("its policy pins a best-effort container", func(t *testing.T) {
		online, err := os.ReadFile("/sys/devices/system/cpu/online")
		check.Must(t, err)
		all, err := cpuset.Parse(strings.TrimSpace(string(online)))
		check.Must(t, err)
		if all.Size() < 2 {
			t.Fatal("this test needs two CPUs")
		}
		last := cpuset.New(all.List()[all.Size()-1])

		spec := testbed.NewPod("router", testbed.Idle("helper"), testbed.Idle("poller"))
		spec.Labels, spec.Annotations = map[string]string{"example.com/team": "net"}, map[string]string{"example.com/pin": "poller"}
		pod := node.CreatePod(t, spec)
		pod.WaitReady(t)
		const allowed = "awk '/^Cpus_allowed_list/ {print $2}' /proc/self/status"
		pod.Expect(t, "poller", testbed.Outputs{allowed: last.String()})
		pod.Expect(t, "helper", testbed.Outputs{allowed: all.Difference(last).String()})
		pod.Delete(t)
		pod.WaitGone(t)
	})
	node.StopAgent(t)
}
