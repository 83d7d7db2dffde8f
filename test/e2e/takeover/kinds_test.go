//go:build e2e

package takeover

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

// fullNode has pods that hold something of the node's.
type fullNode struct {
	*testbed.Node
	// freeCPU is the only one that is not reserved.
	freeCPU string
	pods    []holder
}

// holder is a pod, and the commands that show what its container "main" has.
type holder struct {
	*testbed.Pod
	has testbed.Outputs
}

// newFullNode returns a node that is yet to get an agent.
func newFullNode(t *testing.T) *fullNode {
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	online, err := os.ReadFile("/sys/devices/system/cpu/online")
	check.Must(t, err)
	all, err := cpuset.Parse(strings.TrimSpace(string(online)))
	check.Must(t, err)
	if all.Size() < 2 {
		t.Fatal("this test needs two CPUs")
	}
	last := cpuset.New(slices.Max(all.List()))
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicy, c.ReservedSystemCPUs = "static", all.Difference(last).String()
		c.SyncFrequency.Duration = 2 * time.Second // for a kubelet's volumes
	}})
	return &fullNode{Node: node, freeCPU: last.String()}
}

// add creates a pod. It gets a volume with its labels, by which an agent shows that it looks after it.
func (n *fullNode) add(t *testing.T, spec *v1.Pod, has testbed.Outputs) *testbed.Pod {
	mount(spec, "own-labels", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		{Path: "all", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.labels"}},
	}}})
	pod := n.CreatePod(t, spec)
	n.pods = append(n.pods, holder{pod, has})
	return pod
}

// mount gives the pod's first container a volume, at /<name>.
func mount(pod *v1.Pod, name string, source v1.VolumeSource) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	main := &pod.Spec.Containers[0]
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
}

func (n *fullNode) addExclusiveCPU(t *testing.T) {
	n.add(t, testbed.NewPod("exclusive-cpu", testbed.Sized(testbed.Idle("main"), "", "cpu=1,memory=64Mi")),
		testbed.Outputs{"awk '/^Cpus_allowed_list/ {print $2}' /proc/self/status": n.freeCPU})
}

// addClaim starts examples/dradriver, and plays the scheduler for a pod with one of its devices.
func (n *fullNode) addClaim(t *testing.T) {
	n.StartDaemon(t, "dradriver", testbed.Build(t, "./examples/dradriver"),
		"--node-name", n.Name, "--root-dir", n.RootDir, "--cdi-dir", n.Runtime.CDIDir, "--kubeconfig", n.Cluster.Kubeconfig)
	claims := n.Cluster.Client.ResourceV1().ResourceClaims(n.Cluster.Namespace(t))
	claim := testbed.Create(t, claims, &resourcev1.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Name: "widget"},
		Spec: resourcev1.ResourceClaimSpec{Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{
			{Name: "main", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: "any"}},
		}}},
	})
	spec := idlePod("claim")
	spec.Spec.ResourceClaims = []v1.PodResourceClaim{{Name: "widget", ResourceClaimName: &claim.Name}}
	spec.Spec.Containers[0].Resources.Claims = []v1.ResourceClaim{{Name: "widget"}}
	pod := n.add(t, spec, testbed.Outputs{"ls /dev/widget-*": "/dev/widget-2"})
	claim.Status = resourcev1.ResourceClaimStatus{
		Allocation: &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{Results: []resourcev1.DeviceRequestAllocationResult{
			{Request: "main", Driver: "widget.example.com", Pool: n.Name, Device: "widget-2"},
		}}},
		ReservedFor: []resourcev1.ResourceClaimConsumerReference{{Resource: "pods", Name: pod.Name, UID: pod.UID}},
	}
	_, err := claims.UpdateStatus(t.Context(), claim, metav1.UpdateOptions{})
	check.Must(t, err)
}

func (n *fullNode) addCSIVolume(t *testing.T) {
	name := n.Name + ".nodekit.test"
	testbed.Create(t, n.Cluster.Client.StorageV1().CSIDrivers(), &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)},
	})
	driver := binddriver.Start(t, n.Node, binddriver.Options{Name: name})
	n.WaitCSIDriver(t, name)
	testbed.WriteFile(t, filepath.Join(driver.VolumeDir("disk"), "file"), "stored")
	binddriver.Claim(t, n.Cluster, name, "disk")
	n.add(t, binddriver.Mount(idlePod("csi"), "disk"), testbed.Outputs{"cat /disk/file": "stored"})
}

// addDevice is for a test that is not parallel, because nodes share the plugins' directory.
func (n *fullNode) addDevice(t *testing.T) {
	zeroplugin.Start(t, zeroplugin.Options{IDs: []string{"zero-a", "zero-b"}})
	zeroplugin.WaitOffered(t, n.Node, 2, 2)
	n.add(t, testbed.NewPod("device", zeroplugin.Ask(testbed.Idle("main"), 1)), testbed.Outputs{"ls /dev/zero-*": "/dev/zero-b"})
}

func (n *fullNode) addUserNamespace(t *testing.T) {
	spec, has := idlePod("user-namespace"), testbed.Outputs{}
	spec.Spec.HostUsers = new(false)
	pod := n.add(t, spec, has)
	pod.WaitReady(t)
	const showIDs = "cat /proc/self/uid_map"
	has[showIDs] = strings.Join(strings.Fields(pod.Exec(t, "main", showIDs)), " ")
	if strings.HasPrefix(has[showIDs], "0 0 ") {
		t.Fatalf("the pod has the host's users: %s", has[showIDs])
	}
}

// waitLookedAfter waits until the agent that runs has updated each pod's volume.
func (n *fullNode) waitLookedAfter(t *testing.T, turn string) {
	t.Helper()
	for _, pod := range n.pods {
		pod.Update(t, func(pod *v1.Pod) { metav1.SetMetaDataLabel(&pod.ObjectMeta, "turn", turn) })
	}
	for _, pod := range n.pods {
		path := filepath.Join(n.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~downward-api/own-labels/all")
		testbed.Eventually(t, "the labels of "+pod.Name, func(context.Context) error {
			labels, err := os.ReadFile(path)
			if err == nil && !strings.Contains(string(labels), turn) {
				return fmt.Errorf("they are %s", labels)
			}
			return err
		})
		pod.WaitReady(t)
	}
}

// checkHoldings kills each pod's container, because only a new one shows what the agent takes the pod to have.
func (n *fullNode) checkHoldings(t *testing.T) {
	t.Helper()
	before := runningPods(t, n.Node)
	for _, pod := range n.pods {
		pod.Expect(t, "main", pod.has)
		n.Runtime.Ctr(t, "tasks", "kill", "--signal", "KILL", before[pod.Name].Container)
	}
	for _, pod := range n.pods {
		pod.WaitContainer(t, "main", "to run again", func(s v1.ContainerStatus) bool {
			return s.Ready && !strings.HasSuffix(s.ContainerID, before[pod.Name].Container)
		})
		pod.Expect(t, "main", pod.has)
	}
}

func TestPodsKeepWhatTheyHoldThroughEverySwitch(t *testing.T) {
	// The bed has a /var/lib of its own. This runs once the agent, which writes there, has gone.
	t.Cleanup(func() { check.Must(t, os.RemoveAll(pluginapi.DevicePluginPath)) })
	n := newFullNode(t)
	n.StartKubelet(t)
	n.WaitReady(t)
	n.addClaim(t)
	n.addExclusiveCPU(t)
	n.addCSIVolume(t)
	n.addDevice(t)
	n.addUserNamespace(t)
	n.waitLookedAfter(t, "first")
	before := runningPods(t, n.Node)
	check.Equal(t, "the number of pods", len(before), 5)

	for i, start := range []func(testbed.TB){n.StartAgent, n.StartKubelet, n.StartAgent} {
		n.StopAgent(t)
		start(t)
		zeroplugin.WaitRegistered(t, n.Node, 2)
		n.waitLookedAfter(t, fmt.Sprint("switch-", i))
		check.Equal(t, fmt.Sprint("the pods after switch ", i), runningPods(t, n.Node), before)
	}
	n.checkHoldings(t)
}
