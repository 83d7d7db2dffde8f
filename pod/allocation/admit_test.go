package allocation_test

import (
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
)

func (r *rig) editNode(edit func(*v1.Node)) {
	node := r.node.Load().DeepCopy()
	edit(node)
	r.node.Store(node)
}

func TestAdmission(t *testing.T) {
	port := func(p v1.ContainerPort) func(*v1.PodSpec) {
		return func(s *v1.PodSpec) { s.Containers[0].Ports = []v1.ContainerPort{p} }
	}
	for name, test := range map[string]struct {
		asks   string
		edit   func(*v1.PodSpec)
		reason string
	}{
		"all that is free":    {asks: "cpu=1 memory=3Gi example.com/gpu=1"},
		"a millicore more":    {asks: "cpu=1001m memory=9Gi", reason: "OutOfcpu"},
		"memory":              {asks: "memory=3073Mi", reason: "OutOfmemory"},
		"cpu beyond int64":    {asks: "cpu=10P", reason: "OutOfcpu"},
		"memory beyond int64": {asks: "memory=10E", reason: "OutOfmemory"},
		"huge pages":          {asks: "hugepages-2Mi=2Mi", reason: "OutOfhugepages-2Mi"},
		"extended resource":   {asks: "example.com/gpu=2", reason: "OutOfexample.com/gpu"},
		"one that is unknown": {asks: "example.com/claimed=2"},
		"overhead":            {asks: "cpu=1", edit: func(s *v1.PodSpec) { s.Overhead = list("cpu=1m") }, reason: "OutOfcpu"},
		"selector":            {edit: func(s *v1.PodSpec) { s.NodeSelector = map[string]string{"disk": "ssd"} }, reason: "NodeAffinity"},
		"taint":               {edit: func(s *v1.PodSpec) { s.Tolerations = nil }, reason: "TaintToleration"},
		"port on any address": {edit: port(v1.ContainerPort{HostPort: 80}), reason: "NodePorts"},
		"port elsewhere":      {edit: port(v1.ContainerPort{HostPort: 80, HostIP: "10.0.0.2"})},
		"port of UDP":         {edit: port(v1.ContainerPort{HostPort: 80, Protocol: v1.ProtocolUDP})},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				resident, pod := newPod("resident", "cpu=3 memory=1Gi"), newPod("new", test.asks)
				port(v1.ContainerPort{HostPort: 80, HostIP: "10.0.0.1"})(&resident.Spec)
				r.create(resident)
				r.editNode(func(n *v1.Node) {
					n.Status.Allocatable["example.com/gpu"] = resource.MustParse("1")
					n.Spec.Taints = []v1.Taint{{Key: "drain", Effect: v1.TaintEffectNoExecute}, {Key: "cordon", Effect: v1.TaintEffectNoSchedule}}
				})
				if pod.Spec.Tolerations = []v1.Toleration{{Key: "drain"}}; test.edit != nil {
					test.edit(&pod.Spec)
				}
				r.create(pod)
				if s := r.pods.Get("new").Status; s.Reason != test.reason || (s.Phase == v1.PodRunning) != (test.reason == "") {
					r.Errorf("%s, %s: %s", s.Phase, s.Reason, s.Message)
				}
			})
		})
	}
}

func TestResourceOfADevicePluginThatIsGone(t *testing.T) {
	withRig(t, func(r *rig) {
		r.editNode(func(n *v1.Node) { n.Status.Allocatable["example.com/gpu"] = resource.MustParse("1") })
		r.create(newPod("old", "cpu=1 example.com/gpu=1"))
		r.editNode(func(n *v1.Node) { n.Status.Allocatable["example.com/gpu"] = resource.MustParse("0") })
		r.start()
		r.resize("old", "cpu=2 example.com/gpu=1")
		r.want("old", "Running 2/2/0#0")

		claimed := newPod("claimed", "cpu=1 example.com/gpu=1")
		claimed.Status.ExtendedResourceClaimStatus = &v1.PodExtendedResourceClaimStatus{
			RequestMappings: []v1.ContainerExtendedResourceRequest{{ContainerName: "a", ResourceName: "example.com/gpu"}},
		}
		r.create(claimed, newPod("new", "example.com/gpu=1"))
		r.want("claimed", "Running 1/1/0#0")
		r.want("new", "Failed OutOfexample.com/gpu")
	})
}

func TestPodCountAndItsRelease(t *testing.T) {
	withRig(t, func(r *rig) {
		for i := range 6 {
			r.create(newPod(fmt.Sprint(i), ""))
		}
		r.want("5", "Failed OutOfpods")
		r.start()
		r.must(r.cri.Exit(r.cri.Containers()[0].Status.Id, critest.Exit{}))
		advance(0)
		r.create(newPod("6", ""), newPod("7", ""))
		r.want("6", "Running 0/0/0#0")
		r.want("7", "Failed OutOfpods")
	})
}

func TestRefusalWaitsForNewsOfTheNode(t *testing.T) {
	for _, registered := range []bool{true, false} {
		withRig(t, func(r *rig) {
			delay := 900 * time.Millisecond
			if !registered {
				r.editNode(func(n *v1.Node) { n.UID = "" })
				delay = time.Minute
			}
			pod := newPod("p", "")
			pod.Spec.NodeSelector = map[string]string{"disk": "ssd"}
			r.pods.Put(nodekit.SourceAPI, pod)
			advance(delay)
			r.editNode(func(n *v1.Node) { n.UID, n.Labels = "node", pod.Spec.NodeSelector })
			advance(time.Second)
			r.want("p", "Running 0/0/0#0")
		})
	}
}

func TestCriticalPodPreempts(t *testing.T) {
	const stays, goes = v1.PodRunning, v1.PodFailed
	for asks, want := range map[string][5]v1.PodPhase{ // BestEffort, two Burstable, Guaranteed, and the new pod
		"cpu=0":     {goes, stays, stays, stays, stays}, // for the pod count
		"cpu=500m":  {stays, goes, stays, stays, stays},
		"cpu=1":     {stays, stays, goes, stays, stays},
		"cpu=1500m": {stays, goes, goes, stays, stays},
		"cpu=2":     {stays, stays, stays, goes, stays},
		"cpu=3501m": {stays, stays, stays, stays, goes},
	} {
		withRig(t, func(r *rig) {
			r.cri.SetBehavior(func(*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig) critest.Behavior {
				return critest.Behavior{StopDelay: 20 * time.Second}
			})
			pods := []*v1.Pod{newPod("0", ""), newPod("1", "cpu=500m"), newPod("2", "cpu=1"), newPod("3", "cpu=2 memory=1Gi"), newPod("4", asks)}
			pods[3].Spec.Containers[0].Resources.Limits = list("cpu=2 memory=1Gi")
			r.create(pods[:4]...)
			r.editNode(func(n *v1.Node) { n.Spec.Taints = []v1.Taint{{Key: "drain", Effect: v1.TaintEffectNoExecute}} })
			for _, static := range []*v1.Pod{newPod("static", "cpu=500m"), pods[4]} {
				r.pods.Put(nodekit.SourceFile, static)
				advance(19 * time.Second)
			}
			if want[4] == stays {
				r.want("4", "Unseen")
			}
			advance(time.Second)
			for i, pod := range pods {
				if s := r.pods.Get(pod.UID).Status; s.Phase != want[i] || i < 4 && (s.Reason == "Preempting") != (want[i] == goes) {
					r.Errorf("for %s, pod %d is %s %s", asks, i, s.Phase, s.Reason)
				}
			}
		})
	}
}
