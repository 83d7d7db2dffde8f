//go:build e2e

package lifecycle

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

// onOwnNode runs a test on a new node of each release of containerd.
func onOwnNode(t *testing.T, test func(*testing.T, *testbed.Node)) {
	t.Parallel()
	for _, release := range releases {
		t.Run("containerd "+string(release), func(t *testing.T) {
			t.Parallel()
			test(t, testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Containerd: release}))
		})
	}
}

// settle returns once the agent has run a new pod, and so has dealt with the old ones.
func settle(t *testing.T, node *testbed.Node, name string) {
	t.Helper()
	node.CreatePod(t, withPolicy(v1.RestartPolicyNever, testbed.NewPod(name, testbed.Shell("main", "sleep 1")))).WaitPhase(t, v1.PodSucceeded)
}

func TestKilledAgentRestartsNothing(t *testing.T) {
	onOwnNode(t, func(t *testing.T, node *testbed.Node) {
		spec := testbed.NewPod("server", testbed.Shell("main", note("main")+testbed.IdleScript))
		spec.Spec.InitContainers = []v1.Container{testbed.Shell("init", note("init")), testbed.Sidecar(testbed.Idle("sidecar"))}
		serverJournal, server := newJournal(t, spec), node.CreatePod(t, spec)
		spec = withPolicy(v1.RestartPolicyOnFailure, testbed.NewPod("job", testbed.Shell("main", note("job")+"printf result > /dev/termination-log")))
		jobJournal, job := newJournal(t, spec), node.CreatePod(t, spec)
		spec = withPolicy(v1.RestartPolicyNever, testbed.NewPod("unseen", testbed.Shell("main", await("go")+note("done"))))
		unseenJournal, unseen := newJournal(t, spec), node.CreatePod(t, spec)
		orphan := node.CreatePod(t, testbed.NewPod("orphan", testbed.Idle("main")))
		before := map[*testbed.Pod]*v1.Pod{server: server.WaitReady(t), job: job.WaitPhase(t, v1.PodSucceeded)}
		unseen.WaitReady(t)
		orphan.WaitReady(t)

		node.KillAgent(t)
		orphan.DeleteWithGrace(t, 0)
		unseenJournal.touch("go")
		unseenJournal.want("done")
		node.StartAgent(t)
		unseen.WaitPhase(t, v1.PodSucceeded)
		waitNothingIsLeft(t, node, orphan)
		settle(t, node, "new")
		serverJournal.want("init main")
		jobJournal.want("job")
		unseenJournal.want("done")

		testbed.DiffersFromKubelet(t, "the kubelet rewrites statuses as it starts")
		for pod, before := range before {
			if after := pod.Get(t); after.ResourceVersion != before.ResourceVersion {
				t.Errorf("%s was written (-before +after):\n%s", pod, cmp.Diff(before.Status, after.Status))
			}
		}
	})
}

// kubernetes#99708
func TestRestartKeepsPodWhoseNodeLostItsLabel(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet admits running pods again, and fails this one")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	plain := node.Flags
	node.Flags = append(plain, "--node-labels=disk=ssd")
	node.StartAgent(t)
	spec := testbed.NewPod("choosy", testbed.Idle("main"))
	spec.Spec.NodeSelector = map[string]string{"disk": "ssd"}
	pod := node.CreatePod(t, spec)
	before := pod.WaitReady(t)

	node.StopAgent(t)
	node.Cluster.Kubectl(t, "label", "node", node.Name, "disk-")
	node.Flags = plain
	node.StartAgent(t)
	settle(t, node, "new")
	if after := pod.Get(t); after.ResourceVersion != before.ResourceVersion {
		t.Errorf("the pod is now %s", testbed.Summary(after))
	}
}

func TestKilledRuntimeRestartsNothing(t *testing.T) {
	onOwnNode(t, func(t *testing.T, node *testbed.Node) {
		steady := node.CreatePod(t, testbed.NewPod("steady", testbed.Idle("main")))
		spec := testbed.NewPod("crashing", testbed.Shell("main", await("go")+"rm /j/go; "+note("exit")))
		j, crashing := newJournal(t, spec), node.CreatePod(t, spec)
		steady.WaitReady(t)
		crashing.WaitReady(t)

		node.Runtime.Kill(t)
		j.touch("go")
		j.want("exit")
		node.Runtime.Start(t)
		crashing.WaitContainer(t, "main", "restarted", runningAfter(1))
		if got := steady.Get(t); !runningAfter(0)(testbed.ContainerStatus(got, "main")) {
			t.Errorf("the steady pod is %s", testbed.Summary(got))
		}
	})
}

func TestOversizeListsDoNotTakeTheNodeDown(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet can't list the containers, and turns NotReady")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	cri, padding := node.Runtime.CRI, map[string]string{"padding": strings.Repeat("x", 200_000)}
	for i := range 3 {
		config := &runtimeapi.PodSandboxConfig{
			Metadata: &runtimeapi.PodSandboxMetadata{Name: "large", Namespace: "other", Uid: fmt.Sprint(i)},
			Linux:    &runtimeapi.LinuxPodSandboxConfig{CgroupParent: node.Runtime.CgroupRoot},
		}
		sandbox, err := cri.RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{Config: config})
		for j := 0; j < 40 && err == nil; j++ {
			_, err = cri.CreateContainer(t.Context(), &runtimeapi.CreateContainerRequest{PodSandboxId: sandbox.PodSandboxId, SandboxConfig: config, Config: &runtimeapi.ContainerConfig{
				Metadata: &runtimeapi.ContainerMetadata{Name: fmt.Sprint(j)}, Annotations: padding,
				Image: &runtimeapi.ImageSpec{Image: testbed.BusyboxImage}, Command: []string{"true"},
			}})
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	if _, err := cri.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{}); err == nil {
		t.Fatal("the list is not too large")
	}
	node.StartAgent(t)
	node.WaitReady(t)
	settle(t, node, "new")
}
