//go:build e2e

package node

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp/cmpopts"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// beatQuickly shortens the waits for a periodic write.
func beatQuickly(c *kubeletconfig.KubeletConfiguration) {
	c.NodeStatusUpdateFrequency.Duration = time.Second
	c.NodeStatusReportFrequency.Duration = time.Hour
	c.NodeLeaseDurationSeconds = 4
}

func condition(node *v1.Node, kind v1.NodeConditionType) v1.NodeCondition {
	for _, c := range node.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return v1.NodeCondition{}
}

func patchStatus(t *testing.T, node *testbed.Node, patch string) {
	t.Helper()
	_, err := node.Cluster.Client.CoreV1().Nodes().Patch(t.Context(), node.Name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, "status")
	check.Must(t, err)
}

// waitRenewals returns the lease once it has been renewed n more times for the Node that exists now.
func waitRenewals(t *testing.T, node *testbed.Node, n int) (lease *coordinationv1.Lease) {
	t.Helper()
	owner := node.Object(t).UID
	seen := map[string]bool{}
	testbed.Eventually(t, "the lease to be renewed", func(ctx context.Context) (err error) {
		if lease, err = node.Cluster.Client.CoordinationV1().Leases(v1.NamespaceNodeLease).Get(ctx, node.Name, metav1.GetOptions{}); err != nil {
			return err
		}
		if len(lease.OwnerReferences) != 1 || lease.OwnerReferences[0].UID != owner {
			return fmt.Errorf("its owners are %v", lease.OwnerReferences)
		}
		if seen[lease.ResourceVersion] = true; len(seen) <= n {
			return fmt.Errorf("%d renewals so far", len(seen)-1)
		}
		return nil
	})
	return lease
}

func TestNodeLife(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Config: beatQuickly,
		Flags: []string{
			"--node-labels=example.com/rack=7", "--register-with-taints=dedicated=db:NoSchedule", "--provider-id=metal://7",
			"--max-pods=17", "--system-reserved=cpu=100m,memory=50Mi", "--kube-reserved=cpu=150m",
		},
	})
	taints := []v1.Taint{{Key: "dedicated", Value: "db", Effect: v1.TaintEffectNoSchedule}}

	t.Run("registers", func(t *testing.T) {
		got := node.Wait(t, "listing its images and storage", func(n *v1.Node) bool {
			return len(n.Status.Images) > 0 && !n.Status.Capacity.StorageEphemeral().IsZero()
		})
		check.Equal(t, "labels", got.Labels, map[string]string{
			"example.com/rack": "7", v1.LabelHostname: node.Name,
			v1.LabelOSStable: "linux", "beta.kubernetes.io/os": "linux",
			v1.LabelArchStable: runtime.GOARCH, "beta.kubernetes.io/arch": runtime.GOARCH,
		})
		check.Equal(t, "spec", got.Spec, v1.NodeSpec{ProviderID: "metal://7", Taints: taints})
		check.Equal(t, "addresses", got.Status.Addresses, []v1.NodeAddress{
			{Type: v1.NodeInternalIP, Address: node.IP}, {Type: v1.NodeHostName, Address: node.Name},
		})
		check.Equal(t, "port", got.Status.DaemonEndpoints.KubeletEndpoint.Port, 10250)

		capacity, allocatable := got.Status.Capacity, got.Status.Allocatable
		check.Equal(t, "pods", allocatable.Pods().Value(), 17)
		check.Equal(t, "reserved millicores", capacity.Cpu().MilliValue()-allocatable.Cpu().MilliValue(), 250)
		if !slices.ContainsFunc(got.Status.Images, func(i v1.ContainerImage) bool { return slices.Contains(i.Names, testbed.BusyboxImage) }) {
			t.Errorf("images %v lack %s", got.Status.Images, testbed.BusyboxImage)
		}

		lease := waitRenewals(t, node, 1)
		check.Equal(t, "lease holder", *lease.Spec.HolderIdentity, node.Name)
		check.Equal(t, "lease duration", *lease.Spec.LeaseDurationSeconds, 4)
	})

	t.Run("records events", func(t *testing.T) {
		testbed.Eventually(t, "kubectl describe to show the node's start", func(context.Context) error {
			description := node.Cluster.Kubectl(t, "describe", "node", node.Name)
			for _, want := range []string{"Starting kubelet.", "status is now: NodeHasSufficientMemory"} {
				if !strings.Contains(description, want) {
					return fmt.Errorf("it lacks %q:\n%s", want, description)
				}
			}
			return nil
		})
	})

	t.Run("repairs its own fields and keeps others'", func(t *testing.T) {
		node.Cluster.Kubectl(t, "label", "node", node.Name, "example.com/team=a", "example.com/rack-")
		node.Cluster.Kubectl(t, "taint", "node", node.Name, "dedicated-", "other=x:NoSchedule")
		patchStatus(t, node, `{"status": {
			"capacity": {"example.com/dongle": "4", "pods": "1"},
			"conditions": [{"type": "Ready", "status": "Unknown"}, {"type": "KernelDeadlock", "status": "False", "reason": "Fine"}]}}`)
		got := node.WaitReady(t)

		check.Equal(t, "pod capacity", got.Status.Capacity.Pods().Value(), 17)
		check.Equal(t, "allocatable dongles", got.Status.Allocatable["example.com/dongle"], resource.MustParse("4"))
		check.Equal(t, "other's condition", condition(got, "KernelDeadlock").Reason, "Fine")
		check.Equal(t, "other's label", got.Labels["example.com/team"], "a")
		check.Equal(t, "removed label", got.Labels["example.com/rack"], "")
		check.Equal(t, "taints", got.Spec.Taints, []v1.Taint{{Key: "other", Value: "x", Effect: v1.TaintEffectNoSchedule}})
	})

	t.Run("writes nothing when idle", func(t *testing.T) {
		waitRenewals(t, node, 1)
		before := node.Object(t)
		waitRenewals(t, node, 3)
		check.Equal(t, "the node", node.Object(t), before)
	})

	t.Run("writes nothing across a restart", func(t *testing.T) {
		testbed.DiffersFromKubelet(t, "the kubelet writes its status when it starts, and empties volumesInUse")
		patchStatus(t, node, `{"status": {"volumesInUse": ["nodekit/flex/disk"]}}`)
		before := node.Object(t)
		node.KillAgent(t)
		node.StartAgent(t)
		waitRenewals(t, node, 3)
		check.Equal(t, "the node", node.Object(t), before)
	})

	t.Run("stays away when deleted, until it restarts", func(t *testing.T) {
		nodes := node.Cluster.Client.CoreV1().Nodes()
		check.Must(t, nodes.Delete(t.Context(), node.Name, metav1.DeleteOptions{}))
		// An agent that has run a new pod has had time to register.
		static := testbed.NewPod("later", testbed.Idle("main"))
		node.WriteManifest(t, static)
		testbed.Eventually(t, "a static pod to run", func(context.Context) error {
			if len(node.Runtime.Containers(t, "")) == 0 {
				return errors.New("there is no container")
			}
			return nil
		})
		if _, err := nodes.Get(t.Context(), node.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("reading the Node gives %v", err)
		}

		node.StopAgent(t)
		node.StartAgent(t)
		check.Equal(t, "taints", node.WaitReady(t).Spec.Taints, taints)
		waitRenewals(t, node, 1)
	})
}

func TestStatusIsTheKubelets(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Stopped: true,
		Flags:   []string{"--node-labels=rack=7,bare"},
		Config: func(c *kubeletconfig.KubeletConfiguration) {
			beatQuickly(c)
			c.EvictionHard["nodefs.available"] = "0.1%"
			c.KubeReserved = map[string]string{"cpu": "300m", "memory": "1Gi"}
			c.SystemReserved = map[string]string{"memory": "100M", "pid": "100"}
			c.ReservedSystemCPUs = "0"
			c.PodsPerCore = 3
		},
	})
	complete := func(n *v1.Node) bool {
		return testbed.IsNodeReady(n) && len(n.Status.Images) > 0 && !n.Status.Capacity.StorageEphemeral().IsZero()
	}
	node.StartKubelet(t)
	want := node.Wait(t, "described by the kubelet", complete)
	node.StopAgent(t)
	check.Must(t, node.Cluster.Client.CoreV1().Nodes().Delete(t.Context(), node.Name, metav1.DeleteOptions{}))

	node.StartAgent(t)
	got := node.Wait(t, "described by the agent", complete)
	check.Equal(t, "labels", got.Labels, want.Labels)
	check.Equal(t, "annotations", got.Annotations, want.Annotations)
	check.Equal(t, "status", got.Status, want.Status,
		cmpopts.IgnoreTypes(metav1.Time{}),
		cmpopts.IgnoreFields(v1.NodeSystemInfo{}, "KubeletVersion"),
		cmpopts.SortSlices(func(a, b v1.NodeRuntimeHandler) bool { return a.Name < b.Name }),
		cmpopts.SortSlices(func(a, b v1.ContainerImage) bool { return a.Names[0] < b.Names[0] }))
}

func TestOnlyHostNetworkPodsStartBeforeThePodCIDR(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Network: testbed.NetworkFromPodCIDR, Config: beatQuickly})
	ordinary := node.CreatePod(t, testbed.NewPod("ordinary", testbed.Idle("main")))
	onHost := testbed.NewPod("on-host", testbed.Idle("main"))
	onHost.Spec.HostNetwork = true
	check.Equal(t, "host IP", node.CreatePod(t, onHost).WaitReady(t).Status.HostIP, node.IP)

	ordinary.WaitEvent(t, "NetworkNotReady")
	check.Equal(t, "the ordinary pod's sandboxes", len(node.Runtime.Sandboxes(t, ordinary.UID)), 0)
	node.Wait(t, "NotReady for want of a network", func(n *v1.Node) bool {
		ready := condition(n, v1.NodeReady)
		return ready.Status == v1.ConditionFalse && ready.Reason == "KubeletNotReady" && strings.Contains(ready.Message, "NetworkReady=false")
	})

	node.AssignPodCIDR(t)
	node.WaitReady(t)
	ordinary.WaitReady(t)
}

func TestExternalCloudProviderOwnsTheAddresses(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: beatQuickly, Flags: []string{"--cloud-provider=external"}})
	got := node.Object(t)
	check.Equal(t, "taints", got.Spec.Taints, []v1.Taint{{Key: "node.cloudprovider.kubernetes.io/uninitialized", Value: "true", Effect: v1.TaintEffectNoSchedule}})
	check.Equal(t, "provided IP", got.Annotations["alpha.kubernetes.io/provided-node-ip"], node.IP)

	// These addresses are only ever shown; nothing connects to them.
	node.Cluster.Kubectl(t, "patch", "node", node.Name, "--subresource=status", "--type=merge", "-p",
		`{"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.7"}, {"type": "InternalIP", "address": "2001:db8::7"}]}}`)
	waitRenewals(t, node, 2)
	check.Equal(t, "addresses", node.Object(t).Status.Addresses, []v1.NodeAddress{
		{Type: v1.NodeInternalIP, Address: "192.0.2.7"}, {Type: v1.NodeInternalIP, Address: "2001:db8::7"},
	})
	pod := node.CreatePod(t, testbed.NewPod("pod", testbed.Idle("main"))).WaitReady(t)
	check.Equal(t, "host IPs", pod.Status.HostIPs, []v1.HostIP{{IP: "192.0.2.7"}, {IP: "2001:db8::7"}})
}

func TestAddressOfTheDefaultRoute(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Flags: []string{"--node-ip="}})
	check.Equal(t, "address", node.Object(t).Status.Addresses[0], v1.NodeAddress{Type: v1.NodeInternalIP, Address: node.IP})
}
