//go:build e2e

package allocation

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestNoPodIsPreemptedForOneThatIsRefused(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	most := node.Object(t).Status.Allocatable.Cpu().MilliValue() * 3 / 4
	bystander := node.CreatePod(t, sized("bystander", most, 64))
	bystander.WaitReady(t)

	for name, spoil := range map[string]func(*v1.PodSpec){
		"sysctl": func(s *v1.PodSpec) {
			s.SecurityContext = &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: "kernel.msgmax", Value: "65536"}}}
		},
		"selector": func(s *v1.PodSpec) { s.NodeSelector = map[string]string{"disk": "ssd"} },
		"windows":  func(s *v1.PodSpec) { s.OS = &v1.PodOS{Name: v1.Windows} },
	} {
		critical := sized(name, most, 64)
		critical.Spec.PriorityClassName = "system-node-critical"
		spoil(&critical.Spec)
		node.CreatePod(t, critical).WaitPhase(t, v1.PodFailed)
		if got := bystander.Get(t); !testbed.IsReady(got) || testbed.Condition(got, v1.DisruptionTarget).Type != "" {
			t.Fatalf("after the pod %q, the bystander is %s", name, testbed.Summary(got))
		}
	}
}

func TestOnlyWhatALeavingPodCanFreeIsWaitedFor(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	all := node.Object(t).Status.Allocatable.Cpu().MilliValue()
	board := testbed.HostDir(t)
	leaving := testbed.NewPod("leaving", testbed.Shell("main", "trap '' TERM; until [ -e /board/go ]; do sleep 0.2; done"))
	leaving.Spec.TerminationGracePeriodSeconds = new(int64(600))
	setSize(leaving, all*3/4, 64)
	testbed.MountHostDir(leaving, "board", board)
	node.WriteManifest(t, leaving)
	mirror := node.MirrorPod(t, leaving)
	mirror.WaitReady(t)
	node.RemoveManifest(t, leaving.Name)
	testbed.DiffersFromKubelet(t, "the kubelet refuses a pod that would fit once another has stopped")
	mirror.WaitEvent(t, "Killing")

	choosy := testbed.NewPod("choosy", testbed.Idle("main"))
	choosy.Spec.NodeSelector = map[string]string{"disk": "ssd"}
	for reason, spec := range map[string]*v1.Pod{"NodeAffinity": choosy, "OutOfcpu": sized("huge", all+1, 64)} {
		check.Equal(t, "the reason", node.CreatePod(t, spec).WaitPhase(t, v1.PodFailed).Status.Reason, reason)
	}
	successor := node.CreatePod(t, sized("successor", all*3/4, 64))
	node.CreatePod(t, testbed.NewPod("small", testbed.Idle("main"))).WaitReady(t)
	testbed.WriteFile(t, board+"/go", "")
	successor.WaitReady(t)
}
