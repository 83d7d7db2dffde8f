//go:build e2e

package dra

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// TestWholeCluster has the real scheduler and controller manager, and the features
// that are still behind gates in this version of the API server.
func TestWholeCluster(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{
		Controllers: true, APIServerFlags: []string{"--feature-gates=ResourceHealthStatus=true,DRAExtendedResource=true,DRADeviceTaints=true"},
	})
	node := cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		if c.FeatureGates == nil {
			c.FeatureGates = map[string]bool{}
		}
		c.FeatureGates["ResourceHealthStatus"], c.FeatureGates["DRAExtendedResource"] = true, true
	}})
	d := startDriver(t, node, pluginConfig{Name: "gadget.test"})

	t.Run("kubeletplugin driver", func(t *testing.T) { testKubeletPluginDriver(t, d) })
	t.Run("example driver", func(t *testing.T) { testExampleDriver(t, node) })
	t.Run("extended resource", func(t *testing.T) { testExtendedResource(t, d) })
	t.Run("health across a restart", func(t *testing.T) { testHealthAcrossRestart(t, d) })
	t.Run("what the API server rewrites", func(t *testing.T) { testRewrittenFields(t, node) })
	t.Run("no API server", func(t *testing.T) { testUnprepareWithoutAPIServer(t, d) })
}

// scheduleFromTemplate leaves a pod to the scheduler. Its claim "devices" has the given requests for the driver's devices.
func scheduleFromTemplate(t *testing.T, cluster *testbed.Cluster, driver string, requests []string, containers ...v1.Container) (*testbed.Pod, *resourcev1.ResourceClaim) {
	t.Helper()
	client, namespace := cluster.Client.ResourceV1(), cluster.Namespace(t)
	_, err := client.DeviceClasses().Create(t.Context(), &resourcev1.DeviceClass{
		ObjectMeta: metav1.ObjectMeta{Name: driver},
		Spec: resourcev1.DeviceClassSpec{Selectors: []resourcev1.DeviceSelector{{
			CEL: &resourcev1.CELDeviceSelector{Expression: fmt.Sprintf("device.driver == %q", driver)},
		}}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	template := &resourcev1.ResourceClaimTemplate{ObjectMeta: metav1.ObjectMeta{Name: "devices"}}
	for _, name := range requests {
		template.Spec.Spec.Devices.Requests = append(template.Spec.Spec.Devices.Requests, request(name, driver))
	}
	_, err = client.ResourceClaimTemplates(namespace).Create(t.Context(), template, metav1.CreateOptions{})
	check.Must(t, err)

	spec := testbed.NewPod("user", containers...)
	spec.Spec.ResourceClaims = []v1.PodResourceClaim{{Name: "devices", ResourceClaimTemplateName: &template.Name}}
	pod := cluster.CreatePod(t, spec)
	claim, err := client.ResourceClaims(namespace).Get(t.Context(), *pod.WaitReady(t).Status.ResourceClaimStatuses[0].ResourceClaimName, metav1.GetOptions{})
	check.Must(t, err)
	return pod, claim
}

func testKubeletPluginDriver(t *testing.T, d *driver) {
	pod, claim := scheduleFromTemplate(t, d.node.Cluster, d.Name, []string{"first", "second"},
		user("all", v1.ResourceClaim{Name: "devices"}), user("one", v1.ResourceClaim{Name: "devices", Request: "second"}), user("none"))
	results := claim.Status.Allocation.Devices.Results
	first, second := results[0].Device, results[1].Device
	equal(t, "devices of the whole claim", devicesIn(t, pod, "all"), slices.Sorted(slices.Values([]string{first, second})))
	equal(t, "devices of one request", devicesIn(t, pod, "one"), []string{second})
	equal(t, "devices without a claim", devicesIn(t, pod, "none"), nil)

	shown := podResources(t, d.node, pod)
	describe := func(device string) string {
		return fmt.Sprint(claim.Name, " ", d.Name, " ", d.Node, " ", device, " ", d.cdiName(claim.UID, device))
	}
	equal(t, "PodResources of the whole claim", shown["all"], []string{describe(first), describe(second)})
	equal(t, "PodResources without a claim", shown["none"], nil)

	t.Run("health", func(t *testing.T) {
		testbed.DiffersFromKubelet(t, "kubelet 1.34 shows no health for this claim")
		id := v1.ResourceID(d.cdiName(claim.UID, second))
		waitHealth(t, pod, "one", "claim:devices/second", id, v1.ResourceHealthStatusHealthy)
		d.makeUnhealthy(t, second)
		waitHealth(t, pod, "one", "claim:devices/second", id, v1.ResourceHealthStatusUnhealthy)
		check.Must(t, os.Remove(filepath.Join(d.Dir, second)))
	})

	// The scheduler may give the devices to another pod as soon as this one shows that it has ended.
	resume := d.hold(t, beforeUnprepare)
	pod.Delete(t)
	d.waitAt(t, beforeUnprepare, claim.UID)
	equal(t, "phase before the claim is unprepared", pod.Get(t).Status.Phase, v1.PodRunning)
	resume()
	pod.WaitGone(t)
	equal(t, "prepared once the pod has gone", d.hasPrepared(claim.UID), false)
	equal(t, "calls to prepare", d.reached(beforePrepare, claim.UID), 1)
}

// podResources describes each container's devices as the PodResources API has them.
func podResources(t *testing.T, node *testbed.Node, pod *testbed.Pod) map[string][]string {
	t.Helper()
	conn, err := grpc.NewClient("unix://"+filepath.Join(node.RootDir, "pod-resources", "kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check.Must(t, err)
	defer conn.Close()
	reply, err := podresourcesapi.NewPodResourcesListerClient(conn).Get(t.Context(), &podresourcesapi.GetPodResourcesRequest{PodNamespace: pod.Namespace, PodName: pod.Name})
	check.Must(t, err)
	shown := map[string][]string{}
	for _, c := range reply.GetPodResources().GetContainers() {
		for _, claim := range c.GetDynamicResources() {
			for _, r := range claim.GetClaimResources() {
				// The last is the device's own. Kubelet 1.34 also lists those of the devices before it.
				cdi := r.GetCdiDevices()[len(r.GetCdiDevices())-1]
				shown[c.GetName()] = append(shown[c.GetName()],
					fmt.Sprint(claim.GetClaimName(), " ", r.GetDriverName(), " ", r.GetPoolName(), " ", r.GetDeviceName(), " ", cdi.GetName()))
			}
		}
	}
	return shown
}

func healthOf(s v1.ContainerStatus, name v1.ResourceName, id v1.ResourceID) v1.ResourceHealthStatus {
	for _, status := range s.AllocatedResourcesStatus {
		for _, r := range status.Resources {
			if status.Name == name && r.ResourceID == id {
				return r.Health
			}
		}
	}
	return ""
}

func waitHealth(t *testing.T, pod *testbed.Pod, container string, name v1.ResourceName, id v1.ResourceID, want v1.ResourceHealthStatus) {
	t.Helper()
	pod.WaitContainer(t, container, fmt.Sprintf("showing %s of %s as %s", id, name, want), func(s v1.ContainerStatus) bool { return healthOf(s, name, id) == want })
}

func testExampleDriver(t *testing.T, node *testbed.Node) {
	testbed.DiffersFromKubelet(t, "the kubelet publishes no driver's slices")
	binary, err := filepath.Abs("../../../.tools/bin/dradriver") // There, an unchanged one needs no linking.
	check.Must(t, err)
	build := exec.CommandContext(t.Context(), "flock", binary+".lock", "go", "build", "-o", binary, "../../../examples/dradriver")
	build.Env = append(os.Environ(), "GOPROXY=off")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building the driver: %v\n%s", err, out)
	}
	startProcess(t, node, "dradriver", exec.Command(binary, "--node-name", node.Name, "--root-dir", node.RootDir,
		"--cdi-dir", node.Runtime.CDIDir, "--kubeconfig", claimReader(t, node.Cluster)))

	pod, claim := scheduleFromTemplate(t, node.Cluster, "widget.example.com", []string{"main"}, user("main", v1.ResourceClaim{Name: "devices"}))
	equal(t, "devices", devicesIn(t, pod, "main"), []string{claim.Status.Allocation.Devices.Results[0].Device})
	pod.Delete(t)
	pod.WaitGone(t)
	left, err := filepath.Glob(filepath.Join(node.Runtime.CDIDir, "widget*"))
	check.Must(t, err)
	equal(t, "CDI specifications left", left, nil)
}

// claimReader returns a kubeconfig whose only right is to get ResourceClaims.
func claimReader(t *testing.T, cluster *testbed.Cluster) string {
	t.Helper()
	meta := metav1.ObjectMeta{Name: "claim-reader"}
	_, err := cluster.Client.RbacV1().ClusterRoles().Create(t.Context(), &rbacv1.ClusterRole{
		ObjectMeta: meta,
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{resourcev1.GroupName}, Resources: []string{"resourceclaims"}, Verbs: []string{"get"}}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	_, err = cluster.Client.RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name}, Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: meta.Name}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	config, path := cluster.ConfigFor(t, meta.Name), filepath.Join(t.TempDir(), "kubeconfig")
	check.Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"bed": {Server: config.Host, CertificateAuthority: config.CAFile, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"bed": {ClientCertificateData: config.CertData, ClientKeyData: config.KeyData}},
		Contexts:       map[string]*clientcmdapi.Context{"bed": {Cluster: "bed", AuthInfo: "bed"}},
		CurrentContext: "bed",
	}, path))
	return path
}

// testExtendedResource does what a scheduler does that has the feature.
func testExtendedResource(t *testing.T, d *driver) {
	const name = "gadget.test/gadget"
	asks := user("asks")
	asks.Resources.Limits = v1.ResourceList{name: resource.MustParse("1")}
	spec := testbed.NewPod("extended", asks, user("other"))
	spec.Spec.SchedulerName = "the-test"
	pod := d.node.Cluster.CreatePod(t, spec)
	c := newClaim(t, d, metav1.ObjectMeta{
		Name: "extended", Annotations: map[string]string{resourcev1.ExtendedResourceClaimAnnotation: "true"},
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID, Controller: new(true)}},
	}, "gadget-3")
	pod.Update(t, func(p *v1.Pod) {
		p.Status.ExtendedResourceClaimStatus = &v1.PodExtendedResourceClaimStatus{
			ResourceClaimName: c.Name,
			RequestMappings:   []v1.ContainerExtendedResourceRequest{{ContainerName: "asks", ResourceName: name, RequestName: "main"}},
		}
	}, "status")
	c.schedule(t, pod)
	pod.WaitReady(t)
	equal(t, "devices of the container that asks", devicesIn(t, pod, "asks"), []string{"gadget-3"})
	equal(t, "devices of the other", devicesIn(t, pod, "other"), nil)
	pod.Delete(t)
	d.waitUnprepared(t, c.UID)
}

func testHealthAcrossRestart(t *testing.T, d *driver) {
	testbed.DiffersFromKubelet(t, "the kubelet rewrites statuses when it starts")
	pod, claim := runWithClaim(t, d, "steady", "gadget-2")
	id := v1.ResourceID(d.cdiName(claim, "gadget-2"))
	pod.WaitReady(t)
	waitHealth(t, pod, "main", "claim:device", id, v1.ResourceHealthStatusHealthy)
	before := len(pod.History(t))

	d.node.KillAgent(t)
	d.node.StartAgent(t)
	// Its port is open before it has listed its pods.
	testbed.Eventually(t, "the agent to know the pod", func(context.Context) error {
		_, err := d.node.Cluster.TryKubectl(t, "", "logs", "--namespace="+pod.Namespace, pod.Name, "--container=main")
		return err
	})
	d.makeUnhealthy(t, "gadget-2")
	waitHealth(t, pod, "main", "claim:device", id, v1.ResourceHealthStatusUnhealthy)
	equal(t, "writes to the pod", len(pod.History(t))-before, 1)
}

func testUnprepareWithoutAPIServer(t *testing.T, d *driver) {
	pod, claim := runWithClaim(t, d, "job", "gadget-0", func(p *v1.Pod) { p.Spec.RestartPolicy = v1.RestartPolicyNever })
	pod.WaitReady(t)
	id := d.node.Runtime.Containers(t, pod.UID)[0].GetId()
	d.node.Cluster.StopAPIServer(t)
	d.node.Runtime.Ctr(t, "tasks", "kill", id)
	testbed.Eventually(t, "the claim to be unprepared", func(context.Context) error {
		if d.hasPrepared(claim) {
			return errors.New("its CDI specification exists")
		}
		return nil
	})
	d.node.Cluster.StartAPIServer(t)
}
