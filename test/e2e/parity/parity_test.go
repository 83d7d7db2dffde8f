//go:build e2e

// Package parity runs generated pods on the stock kubelet and then on the agent, and compares
// all that can be seen of them.
package parity

import (
	"context"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/podgen"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var (
	podCount  = flag.Int("pods", batchSize, "how many pods to compare")
	firstSeed = flag.Uint64("seed", 14, "the seed of the first pod; the others follow it")
)

const (
	// batchSize pods fit the CPU of the smallest host.
	batchSize = 10
	// quiet is how long the pods of a batch must stay the same to have settled.
	quiet = 3 * time.Second
	// finalizer keeps a deleted pod's last status.
	finalizer = "nodekit.test/observed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestGeneratedPods(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node, world := newNode(t)
	pods := node.Cluster.Client.CoreV1().Pods(node.Cluster.Namespace(t))
	var cases []*podgen.Case
	for i := range uint64(*podCount) {
		c, err := podgen.Generate(*firstSeed+i, world)
		check.Must(t, err)
		// An invalid pod is better found now than after hundreds have run.
		_, err = pods.Create(t.Context(), c.Pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if err != nil {
			t.Errorf("one that %s, with %q: %v", c.Name, c.Traits, err)
		}
		cases = append(cases, c)
	}
	if t.Failed() {
		return
	}

	node.StartKubelet(t)
	kubelets := runAll(t, node, cases)
	node.StopAgent(t)
	node.StartAgent(t)
	compare(t, cases, kubelets, runAll(t, node, cases))
}

// newNode returns a stopped node with all that package podgen expects.
func newNode(t *testing.T) (*testbed.Node, podgen.World) {
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{APIServerFlags: []string{
		"--feature-gates=ClusterTrustBundle=true,ClusterTrustBundleProjection=true,PodCertificateRequest=true,ContainerStopSignals=true",
		"--runtime-config=certificates.k8s.io/v1beta1=true,certificates.k8s.io/v1alpha1=true",
	}})
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		for _, gate := range []string{"ClusterTrustBundleProjection", "PodCertificateRequest", "ContainerStopSignals"} {
			c.FeatureGates[gate] = true
		}
		c.ClusterDNS, c.ClusterDomain = []string{"192.0.2.53"}, "cluster.local"
		c.SyncFrequency.Duration = 3 * time.Second
		c.EventRecordQPS, c.RegistryPullQPS = new(int32(0)), new(int32(0))
	}})
	world := podgen.World{Image: testbed.BusyboxImage, OtherImage: testbed.OtherBusyboxImage, HostDir: testbed.HostDir(t), Driver: "parity.nodekit.test"}

	client, namespace := cluster.Client, cluster.Namespace(t)
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
	testbed.Create(t, client.CoreV1().ConfigMaps(namespace), &v1.ConfigMap{ObjectMeta: named("settings"), Data: map[string]string{"colour": "blue", "size": "9"}})
	testbed.Create(t, client.CoreV1().Secrets(namespace), &v1.Secret{ObjectMeta: named("secret"), StringData: map[string]string{"password": "swordfish"}})
	testbed.Create(t, client.CoreV1().Services(namespace), &v1.Service{ObjectMeta: named("shop"), Spec: v1.ServiceSpec{Ports: []v1.ServicePort{{Name: "web", Port: 80}}}})
	testbed.Create(t, client.NodeV1().RuntimeClasses(), &nodev1.RuntimeClass{
		ObjectMeta: named("other"), Handler: testbed.RuntimeHandler, Overhead: &nodev1.Overhead{PodFixed: testbed.Resources("cpu=10m,memory=4Mi", "").Requests},
	})
	testbed.Create(t, client.StorageV1().CSIDrivers(), &storagev1.CSIDriver{ObjectMeta: named(world.Driver), Spec: storagev1.CSIDriverSpec{
		AttachRequired: new(false), VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral, storagev1.VolumeLifecyclePersistent},
	}})
	binddriver.Start(t, node, binddriver.Options{Name: world.Driver})
	binddriver.Claim(t, cluster, world.Driver, "data")
	testbed.WriteFile(t, filepath.Join(node.RootDir, "seccomp/allow.json"), `{"defaultAction": "SCMP_ACT_ALLOW"}`)
	return node, world
}

// runAll returns what is seen of each case under the agent that runs.
func runAll(t *testing.T, node *testbed.Node, cases []*podgen.Case) (all []facts) {
	warmUp(t, node)
	for batch := range slices.Chunk(cases, batchSize) {
		var pods []*testbed.Pod
		for _, c := range batch {
			spec := c.Pod.DeepCopy()
			spec.Finalizers = []string{finalizer}
			pods = append(pods, node.CreatePod(t, spec))
		}
		statuses := make([]*v1.Pod, len(batch))
		for i, c := range batch {
			statuses[i] = play(t, c, pods[i])
		}
		all = append(all, observeSettled(t, node, batch, pods, statuses)...)

		for i, pod := range pods {
			pod.Update(t, func(pod *v1.Pod) { pod.Finalizers = nil })
			grace := int64(1)
			if len(batch[i].Pod.Spec.ResourceClaims) > 0 {
				grace = 0 // The kubelet never lets go of a pod whose claim was never made.
			}
			// One that was deleted in its plot has gone with that.
			_ = node.Cluster.Client.CoreV1().Pods(pod.Namespace).Delete(t.Context(), pod.Name, metav1.DeleteOptions{GracePeriodSeconds: &grace})
		}
		for _, pod := range pods {
			pod.WaitGone(t)
		}
	}
	return all
}

// warmUp waits until the agent knows its Node and its CSI driver, or the first pods would tell of that.
func warmUp(t *testing.T, node *testbed.Node) {
	pod := node.CreatePod(t, binddriver.Mount(testbed.NewPod("first", testbed.Idle("main")), "data"))
	pod.WaitReady(t)
	pod.Delete(t)
	pod.WaitGone(t)
}

// play takes a pod through its plot, and returns it as it was when that ended.
func play(t *testing.T, c *podgen.Case, pod *testbed.Pod) *v1.Pod {
	what := fmt.Sprintf("as one that %s, with %q", c.Name, c.Traits)
	if c.DeleteAfter != "" {
		pod.WaitEvent(t, c.DeleteAfter)
		pod.Wait(t, what, func(pod *v1.Pod) bool { return len(pod.Status.ContainerStatuses) > 0 })
		pod.DeleteWithGrace(t, 1)
	}
	settled := pod.WaitSeen(t, what, func(pod *v1.Pod) bool {
		waiting := testbed.ContainerStatus(pod, "main").State.Waiting
		switch {
		case c.Until.Ready:
			return testbed.IsReady(pod)
		case c.Until.Waiting != "":
			return waiting != nil && (c.Until.Waiting == "any" || waiting.Reason == c.Until.Waiting)
		default:
			return pod.Status.Phase == c.Until.Phase
		}
	})
	if c.Until.Event != "" {
		pod.WaitEvent(t, c.Until.Event)
	}
	if c.Debugger != nil {
		pod.Update(t, func(pod *v1.Pod) { pod.Spec.EphemeralContainers = []v1.EphemeralContainer{*c.Debugger} }, "ephemeralcontainers")
		pod.WaitContainer(t, c.Debugger.Name, "running", func(s v1.ContainerStatus) bool { return s.State.Running != nil })
	}
	return settled
}

// observeSettled looks at a batch until it has stayed the same for a while.
func observeSettled(t *testing.T, node *testbed.Node, batch []*podgen.Case, pods []*testbed.Pod, atEnd []*v1.Pod) (last []facts) {
	testbed.Eventually(t, "the pods to settle", func(context.Context) error {
		if last != nil {
			time.Sleep(quiet)
		}
		before := last
		last = nil
		for i, c := range batch {
			last = append(last, observe(t, node, c, pods[i], atEnd[i]))
		}
		if before == nil {
			return fmt.Errorf("they have been seen only once")
		}
		for i := range last {
			if changed := differingKeys(before[i], last[i]); len(changed) > 0 {
				return fmt.Errorf("%s has changed in %q", pods[i], changed)
			}
		}
		return nil
	})
	return last
}
