//go:build e2e

package node

import (
	"context"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestLoopbackIsClosedToOtherHosts(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.HealthzBindAddress, c.HealthzPort = "127.0.0.7", new(int32(10248))
		c.MakeIPTablesUtilChains = new(false)
	}})
	node.StartAgent(t)
	// kube-proxy sets this. It belongs to the node's network namespace.
	_, err := node.Command("sh", "-c", "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet")
	check.Must(t, err)

	// The neighbour is a pod that sends its packets for 127.0.0.0/8 to the node.
	spec := testbed.NewPod("neighbour", testbed.Idle("main"))
	spec.Spec.Containers[0].SecurityContext = &v1.SecurityContext{Privileged: new(true)}
	neighbour := node.CreatePod(t, spec)
	neighbour.WaitReady(t)
	gateway, _, err := net.ParseCIDR(node.PodCIDR)
	check.Must(t, err)
	gateway.To4()[3]++
	neighbour.Exec(t, "main", fmt.Sprint("echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; ip addr flush dev lo; ip route add 127.0.0.0/8 via ", gateway))
	const fetch = "timeout 3 wget -qO- http://127.0.0.7:10248/healthz 2>/dev/null || echo closed"
	neighbour.WaitOutputs(t, "main", testbed.Outputs{fetch: "ok"})

	node.StopAgent(t)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.MakeIPTablesUtilChains = nil })
	node.StartAgent(t)
	testbed.Eventually(t, "the firewall", func(context.Context) error {
		_, err := node.Command("iptables", "--wait", "--check", "INPUT", "--jump", "KUBE-FIREWALL")
		return err
	})
	neighbour.Expect(t, "main", testbed.Outputs{fetch: "closed"})
}

func TestAgentMovesToItsCgroup(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	own := node.Runtime.CgroupRoot + "/agent"
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.KubeletCgroups = own })
	node.StartAgent(t)
	testbed.Eventually(t, "the agent to be in "+own, func(context.Context) error {
		cgroups, err := os.ReadFile("/proc/" + strconv.Itoa(node.AgentPID()) + "/cgroup")
		if err == nil && !strings.Contains(string(cgroups), ":"+own+"\n") {
			return fmt.Errorf("it is in %s", cgroups)
		}
		return err
	})
}
