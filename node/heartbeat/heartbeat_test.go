package heartbeat

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

func inWorld(t *testing.T, test func(t *testing.T, w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newWorld()) })
}

func between(t *testing.T, what string, got, lowest, highest int) {
	t.Helper()
	if got < lowest || got > highest {
		t.Errorf("%s: got %d, want %d to %d", what, got, lowest, highest)
	}
}

func TestIdleNodeCostsLittle(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.images = []v1.ContainerImage{{Names: []string{"a"}, SizeBytes: 1}, {Names: []string{"b"}, SizeBytes: 1}}
		w.start(t, Options{MaxImages: -1})
		before := w.condition(v1.NodeReady)
		equal(t, "Ready", before.Status, v1.ConditionTrue)

		w.edit(func() { w.nodeWrites, w.renewals, w.statusCalls = 0, 0, 0 }, time.Hour)
		between(t, "status writes in an hour", w.nodeWrites, 11, 12)
		between(t, "renewals", w.renewals, 345, 360)
		between(t, "runtime checks", w.statusCalls, 359, 360)
		after := w.condition(v1.NodeReady)
		equal(t, "transition time", after.LastTransitionTime, before.LastTransitionTime)
		if age := time.Since(after.LastHeartbeatTime.Time); age > 6*time.Minute {
			t.Errorf("the last heartbeat is %v old", age)
		}
	})
}

func TestTurnsReadyPromptly(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.status.NetworkNotReady = errors.New("no CNI")
		h, _ := w.start(t, Options{})
		w.advance(time.Minute)
		equal(t, "message", w.condition(v1.NodeReady).Message, "container runtime network not ready: no CNI")
		equal(t, "network", message(h.NetworkReady()), "no CNI")
		between(t, "checks in a minute", w.statusCalls, 60, 75)

		changed := h.Changed()
		w.edit(func() { w.status.NetworkNotReady, w.changes, w.events = nil, 0, nil }, time.Second)
		equal(t, "Ready", w.condition(v1.NodeReady).Status, v1.ConditionTrue)
		equal(t, "network", h.NetworkReady(), nil)
		equal(t, "calls of OnChange", w.changes, 1)
		equal(t, "events", w.events, []string{"NodeReady"})
		_, registered, ready := h.Startup()
		equal(t, "minutes from registration to Ready", ready.Sub(registered).Round(time.Minute), time.Minute)
		select {
		case <-changed:
		default:
			t.Error("Changed did not fire")
		}
	})
}

func TestRuntimeOutage(t *testing.T) {
	for name, fail := range map[string]func(*world){
		"refuses": func(w *world) { w.statusErr = errDown },
		"hangs":   func(w *world) { w.statusHangs = true },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(t *testing.T, w *world) {
				h, _ := w.start(t, Options{})
				w.edit(func() { fail(w); w.renewals = 0 }, 29*time.Second)
				equal(t, "Ready within the grace", w.condition(v1.NodeReady).Status, v1.ConditionTrue)
				w.advance(15 * time.Second)
				if ready := w.condition(v1.NodeReady); ready.Status != v1.ConditionFalse || !strings.HasPrefix(ready.Message, "container runtime is down") {
					t.Errorf("after the grace, Ready is %+v", ready)
				}
				equal(t, "renewals meanwhile", w.renewals, 4)
				equal(t, "runtime version", w.node.Status.NodeInfo.ContainerRuntimeVersion, "fake://1")
				equal(t, "network", h.NetworkReady(), nil)

				w.edit(func() { w.statusErr, w.statusHangs = nil, false }, 11*time.Second)
				equal(t, "Ready afterwards", w.condition(v1.NodeReady).Status, v1.ConditionTrue)
			})
		})
	}
}

func TestHealthAndRuntimeCondition(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.start(t, Options{})
		w.edit(func() { w.health, w.status.NotReady = errors.New("no relist"), errors.New("broken") }, 10*time.Second)
		ready := w.condition(v1.NodeReady)
		equal(t, "Ready", []string{string(ready.Status), ready.Reason, ready.Message},
			[]string{"False", "KubeletNotReady", "container runtime not ready: broken; no relist"})
		equal(t, "last event", w.events[len(w.events)-1], "NodeNotReady")
	})
}

func TestRestart(t *testing.T) {
	restart := func(t *testing.T, w *world, meanwhile func()) {
		w.images = []v1.ContainerImage{{Names: []string{"a"}, SizeBytes: 1}}
		_, stop := w.start(t, Options{MaxImages: 50})
		stop()
		w.edit(func() { meanwhile(); w.nodeWrites, w.events, w.health = 0, nil, errors.New("no relist yet") }, time.Second)
		w.start(t, Options{MaxImages: 50})
	}
	t.Run("changes nothing", func(t *testing.T) {
		inWorld(t, func(t *testing.T, w *world) {
			restart(t, w, func() {})
			w.advance(5 * time.Second)
			w.edit(func() { w.health = nil }, time.Minute)
			equal(t, "writes", w.nodeWrites, 0)
			equal(t, "events", w.events, []string{"Starting"})
		})
	})
	t.Run("admits a lasting fault", func(t *testing.T) {
		inWorld(t, func(t *testing.T, w *world) {
			restart(t, w, func() { w.statusErr = errDown })
			w.advance(settleTime + time.Second)
			equal(t, "Ready", w.condition(v1.NodeReady).Status, v1.ConditionFalse)
			equal(t, "images", len(w.node.Status.Images), 1)
			equal(t, "runtime version", w.node.Status.NodeInfo.ContainerRuntimeVersion, "fake://1")
		})
	})
	t.Run("after a reboot assumes nothing", func(t *testing.T) {
		inWorld(t, func(t *testing.T, w *world) {
			restart(t, w, func() { w.host["proc/sys/kernel/random/boot_id"].Data = []byte("boot-2") })
			equal(t, "Ready", w.condition(v1.NodeReady).Status, v1.ConditionFalse)
			equal(t, "events", w.events, []string{"Starting", "Rebooted", "NodeNotReady"})
		})
	})
}

func TestPressureOutlastsARestartUntilItIsMeasured(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, stop := w.start(t, Options{})
		for _, p := range pressures {
			h.SetPressure(p.condition, true)
		}
		w.advance(time.Minute)
		stop()
		want := func(memory, disk, pids v1.ConditionStatus) {
			t.Helper()
			equal(t, "pressures", []v1.ConditionStatus{
				w.condition(v1.NodeMemoryPressure).Status, w.condition(v1.NodeDiskPressure).Status, w.condition(v1.NodePIDPressure).Status,
			}, []v1.ConditionStatus{memory, disk, pids})
		}

		h, _ = w.start(t, Options{})
		w.advance(30 * time.Second)
		want("True", "True", "True")
		h.SetPressure(v1.NodeMemoryPressure, false)
		h.SetPressure(v1.NodeDiskPressure, true)
		w.advance(0)
		want("False", "True", "True")
		w.advance(time.Minute)
		want("False", "True", "False")
	})
}

func TestOthersFieldsSurvive(t *testing.T) {
	for name, stalled := range map[string]bool{"seen by the watch": false, "found by a conflict": true} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(t *testing.T, w *world) {
				h, _ := w.start(t, Options{Labels: map[string]string{"own": "1"}, Taints: []v1.Taint{{Key: "own"}}})
				w.edit(func() { w.watchStalled = stalled }, 0)
				foreign := v1.NodeCondition{Type: v1.NodeNetworkUnavailable, Status: v1.ConditionFalse, Reason: "RouteCreated"}
				w.editNode(func(n *v1.Node) {
					n.Labels = map[string]string{"theirs": "1", v1.LabelHostname: "alias"}
					n.Spec.Taints = []v1.Taint{{Key: "theirs"}}
					n.Status.Conditions = append(n.Status.Conditions, foreign)
					n.Status.VolumesInUse = []v1.UniqueVolumeName{"disk"}
					n.Status.Capacity["example.com/gpu"] = resource.MustParse("2")
					n.Status.Capacity["hugepages-32Mi"] = resource.MustParse("32Mi")
					n.Status.Allocatable["example.com/gone"] = resource.MustParse("1")
					n.Status.Addresses = nil
				})
				h.SetPressure(v1.NodeDiskPressure, true)
				w.advance(0)

				n := w.node
				equal(t, "pressure", w.condition(v1.NodeDiskPressure).Reason, "KubeletHasDiskPressure")
				equal(t, "labels", []string{n.Labels["own"], n.Labels["theirs"], n.Labels[v1.LabelHostname], n.Labels[v1.LabelOSStable]},
					[]string{"", "1", "alias", "linux"})
				equal(t, "taints", n.Spec.Taints, []v1.Taint{{Key: "theirs"}})
				equal(t, "condition", w.condition(foreign.Type), foreign)
				equal(t, "volumes", n.Status.VolumesInUse, []v1.UniqueVolumeName{"disk"})
				equal(t, "allocatable", amounts(n.Status.Allocatable), "cpu=4 example.com/gpu=2 hugepages-1Gi=0 hugepages-2Mi=1Gi memory=7Gi pods=110")
				equal(t, "addresses", len(n.Status.Addresses), 2)
				equal(t, "readers' node", h.Node(), n)
			})
		})
	}
}

func TestUnavailableResourcesAreNotAllocatable(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.start(t, Options{Unavailable: []v1.ResourceName{"example.com/gpu", "example.com/absent"}})
		w.editNode(func(n *v1.Node) {
			for _, name := range []v1.ResourceName{"example.com/gpu", "example.com/licence"} {
				n.Status.Capacity[name], n.Status.Allocatable[name] = resource.MustParse("2"), resource.MustParse("2")
			}
		})
		w.advance(time.Second)
		equal(t, "capacity", amounts(w.node.Status.Capacity), "cpu=4 example.com/gpu=2 example.com/licence=2 hugepages-1Gi=0 hugepages-2Mi=1Gi memory=8Gi pods=110")
		equal(t, "allocatable", amounts(w.node.Status.Allocatable), "cpu=4 example.com/gpu=0 example.com/licence=2 hugepages-1Gi=0 hugepages-2Mi=1Gi memory=7Gi pods=110")
	})
}

func TestRepairsAreQuickButPaced(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.start(t, Options{})
		doubt := func(n *v1.Node) { findCondition(n.Status.Conditions, v1.NodeReady).Status = v1.ConditionUnknown }
		w.advance(time.Minute)
		w.editNode(doubt)
		equal(t, "Ready", w.condition(v1.NodeReady).Status, v1.ConditionTrue)
		equal(t, "transition time", w.condition(v1.NodeReady).LastTransitionTime, metav1.Now())

		w.edit(func() { w.nodeWrites = 0 }, 0)
		for range 600 {
			w.editNode(doubt)
			w.advance(100 * time.Millisecond)
		}
		between(t, "writes in a minute's fight", w.nodeWrites, 1, 71)
		w.advance(3 * time.Second)
		equal(t, "Ready after the fight", w.condition(v1.NodeReady).Status, v1.ConditionTrue)
	})
}

func TestFieldThatTheServerDropsIsNotSentForever(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.status.Features = &v1.NodeFeatures{SupplementalGroupsPolicy: new(true)}
		w.admit = func(n *v1.Node) { n.Status.Features = nil }
		h, _ := w.start(t, Options{})
		w.edit(func() { w.nodeWrites = 0 }, 4*time.Minute)
		equal(t, "writes", w.nodeWrites, 0)
		h.SetPressure(v1.NodePIDPressure, true)
		w.advance(10 * time.Second)
		equal(t, "writes for one change", w.nodeWrites, 1)
	})
}

func TestDeletedNodeStaysAway(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.start(t, Options{})
		old := w.node.DeepCopy()
		w.deleteNode()
		w.edit(func() { w.lease = nil }, time.Hour) // as the garbage collector does
		if w.node != nil || w.lease != nil {
			t.Fatalf("the node is %v, and its lease %v", w.node, w.lease)
		}

		old.UID = "restored"
		w.edit(func() { w.node = old }, time.Hour)
		equal(t, "lease owner once someone brings it back", w.lease.OwnerReferences[0].UID, old.UID)
	})
}

func TestSkipRegistration(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, _ := w.start(t, Options{SkipRegistration: true})
		w.advance(time.Hour)
		equal(t, "writes and renewals", w.nodeWrites+w.renewals, 0)
		equal(t, "registered", h.view.Load().registered, false)

		w.edit(func() { w.store(watch.Added, &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node"}}) }, time.Second)
		equal(t, "Ready", w.condition(v1.NodeReady).Status, v1.ConditionTrue)
		equal(t, "renewals", w.renewals, 1)
		w.deleteNode()
		w.advance(time.Hour)
		equal(t, "the node after its deletion", w.node, nil)
	})
}

func TestAPIServerOutage(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.apiDown = true
		h, _ := w.start(t, Options{})
		w.advance(time.Hour)
		equal(t, "registered, ready", []bool{h.view.Load().registered, isReady(h.Node())}, []bool{false, true})
		equal(t, "host IPs", h.HostIPs(), ips("10.0.0.1"))

		w.edit(func() { w.apiDown = false }, 6*time.Second)
		equal(t, "registered, ready", []bool{h.view.Load().registered, isReady(w.node)}, []bool{true, true})
		equal(t, "calls of OnUnreachable", w.unreachable, 0)

		w.edit(func() { w.apiDown = true }, 0)
		h.SetPressure(v1.NodeMemoryPressure, true)
		w.advance(time.Minute)
		between(t, "calls of OnUnreachable", w.unreachable, 1, 20)
		w.edit(func() { w.apiDown, w.renewals = false, 0 }, 6*time.Second)
		equal(t, "renewals", w.renewals, 1)
		equal(t, "pressure", w.condition(v1.NodeMemoryPressure).Status, v1.ConditionTrue)
	})
}

func TestPodCIDRsReachTheRuntime(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.start(t, Options{PodCIDRs: prefixes("10.1.0.0/24")})
		equal(t, "configured", w.cidrs, prefixes("10.1.0.0/24"))

		assigned := []string{"10.02.0.0/24", "fd02::/64"}
		w.edit(func() { w.cidrErr = errDown }, 0)
		w.editNode(func(n *v1.Node) { n.Spec.PodCIDRs = assigned })
		w.edit(func() { w.cidrErr = nil }, 100*time.Millisecond)
		equal(t, "assigned", w.cidrs, prefixes("10.2.0.0/24", "fd02::/64"))
	})
}

func TestImages(t *testing.T) {
	small := v1.ContainerImage{Names: []string{"small"}, SizeBytes: 1}
	large := v1.ContainerImage{Names: strings.Fields("a b c d e f"), SizeBytes: 2}
	trimmed := v1.ContainerImage{Names: large.Names[:5], SizeBytes: 2}
	for limit, want := range map[int32][]v1.ContainerImage{0: nil, 1: {trimmed}, -1: {trimmed, small}} {
		inWorld(t, func(t *testing.T, w *world) {
			w.start(t, Options{MaxImages: limit})
			w.edit(func() { w.images = []v1.ContainerImage{large, small} }, imageInterval)
			equal(t, "images", w.node.Status.Images, want)
			w.edit(func() { w.images = nil }, imageInterval)
			equal(t, "images after their removal", w.node.Status.Images, nil)
		})
	}
}

func TestCordonIsAnEvent(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.start(t, Options{})
		if !slices.Contains(w.events, "NodeHasSufficientMemory") || slices.Contains(w.events, "NodeNotReady") {
			t.Errorf("the first events are %v", w.events)
		}
		w.edit(func() { w.events = nil }, 0)
		w.editNode(func(n *v1.Node) { n.Spec.Unschedulable = true })
		w.editNode(func(n *v1.Node) { n.Spec.Unschedulable = false })
		equal(t, "events", w.events, []string{"NodeNotSchedulable", "NodeSchedulable"})
	})
}

func TestLateWatchEventIsIgnored(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, _ := w.start(t, Options{})
		old := w.node.DeepCopy()
		w.editNode(func(n *v1.Node) { n.Labels["new"] = "1" })
		w.edit(func() { w.watchers[0].Modify(old) }, 0)
		equal(t, "label", h.Node().Labels["new"], "1")
	})
}
