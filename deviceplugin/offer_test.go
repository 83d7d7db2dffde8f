package deviceplugin_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/deviceplugin"
)

func TestHealthAndCapacity(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plug(newPlugin("!a b@1 c c !d d"))
		equal(t, n.offered(gpu), "2/4")
		equal(t, n.AllocatableDevices(), []nodekit.PluginDevice{{Resource: gpu, ID: "b", Nodes: 2}, {Resource: gpu, ID: "c"}})
		refused(t, n.admit(newPod("big", "app=3")), "spec.containers[0] (app) asks for 3 of example.com/gpu, but 2 are free: the plugin lists 4, of which 2 are healthy")
		equal(t, n.run(newPod("p", "app=2")), "b,c")
		n.relist(p, "a")
		equal(t, n.offered(gpu), "1/1")
	})
}

// kubernetes/kubernetes#119248
func TestNewPodWaitsForPlugin(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.unplug(n.plug(newPlugin("a")))
		pod := newPod("p", "app=1")
		waits(t, n.admit(pod), "waiting for the device plugin of example.com/gpu")
		pass(grace - time.Second)
		n.plug(newPlugin("a"))
		equal(t, n.wasWoken("p"), true)
		pass(grace)
		equal(t, n.run(pod), "a")
	})
}

// A later hook would refuse a pod that got through before the Node had the devices.
func TestNodeHearsBeforePods(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a"))
		var meanwhile func()
		n.restart(func() {
			n.opts.NodeChanged = func() {
				if meanwhile != nil {
					meanwhile()
				}
			}
		})
		var err error
		meanwhile = func() { err = n.admit(newPod("p", "app=1")) }
		n.plug(newPlugin("a"))
		waits(t, err, "waiting for the device plugin")
		equal(t, n.wasWoken("p"), true)
		meanwhile = nil
	})
}

func TestFiveMinuteRule(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.leftovers()
		p := n.plug(newPlugin("a b"))
		holder, late := newPod("holder", "app=1"), newPod("late", "app=1")
		n.run(holder)
		n.unplug(p)
		pass(grace - time.Second)
		equal(t, n.offered(gpu), "0/2")
		waits(t, n.admit(late), "waiting for the device plugin")

		pass(time.Second)
		equal(t, n.offered(gpu), "0/0")
		equal(t, n.wasWoken("late"), true)
		refused(t, n.admit(late), "away for more than 5m")
		equal(t, n.start(holder, "app"), "a")

		// Once no pod needs it, an administrator may use the name for something else.
		n.end("holder")
		n.amend()
		n.shown.Status.Capacity[gpu] = resource.MustParse("7")
		n.amend()
		equal(t, n.offered(gpu), "0/7")
		must(t, n.admit(late))
	})
}

func TestAmendNodeOnNewMachine(t *testing.T) {
	t.Parallel()
	const inherited, own = "example.com/inherited", "example.com/own"
	for _, isNew := range []bool{true, false} {
		n := newNode(t)
		if !isNew {
			must(t, os.Mkdir(filepath.Join(n.opts.RootDir, "pods"), 0o700))
		}
		var err error
		n.Manager, err = deviceplugin.New(n.opts)
		must(t, err)
		four := resource.MustParse("4")
		// Another amender offers a resource before the API server's Node is known.
		n.AmendNode(&v1.Node{Status: v1.NodeStatus{Capacity: v1.ResourceList{own: four}}})
		n.shown.Status.Capacity = v1.ResourceList{v1.ResourceCPU: four, inherited: four, own: four}
		n.shown.Status.Allocatable = n.shown.Status.Capacity.DeepCopy()
		n.amend()
		equal(t, n.offered(inherited), map[bool]string{true: "0/0", false: "4/4"}[isNew])
		equal(t, n.offered(own), "4/4")
		equal(t, n.offered(v1.ResourceCPU), "4/4")

		// It is zeroed only once.
		n.amend()
		n.shown.Status.Capacity[inherited], n.shown.Status.Allocatable[inherited] = four, four
		n.amend()
		equal(t, n.offered(inherited), "4/4")
	}
}

func TestListBeyondDefaultMessageSize(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		var list strings.Builder
		for i := range 1100 {
			// They are unhealthy to keep them out of the checkpoint, which is slow under the race detector.
			fmt.Fprintf(&list, "!%04000d ", i)
		}
		n.plug(newPlugin(list.String()))
		equal(t, n.offered(gpu), "0/1100")
	})
}

func TestStatusHealth(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plug(newPlugin("a b c"))
		pod := newPod("p", "side=1", "app=2", "plain=0")
		health := func() string {
			status := v1.PodStatus{
				InitContainerStatuses: []v1.ContainerStatus{{Name: "side"}},
				ContainerStatuses:     []v1.ContainerStatus{{Name: "app"}, {Name: "plain"}},
			}
			n.AmendStatus(nodekit.StatusArgs{Pod: pod, Status: &status})
			pod.Status = status
			var words []string
			for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
				for _, r := range c.AllocatedResourcesStatus {
					equal(t, r.Name, gpu)
					for _, d := range r.Resources {
						words = append(words, fmt.Sprintf("%s/%s=%s", c.Name, d.ResourceID, d.Health))
					}
				}
			}
			return strings.Join(words, " ")
		}
		must(t, n.admit(pod))
		equal(t, health(), "")
		n.startAll(pod)
		equal(t, health(), "side/a=Healthy app/b=Healthy app/c=Healthy")

		n.relist(p, "a !b")
		equal(t, n.wasWoken("p"), true)
		const ailing = "side/a=Healthy app/b=Unhealthy app/c=Unknown"
		equal(t, health(), ailing)
		n.relist(p, "a !b")
		equal(t, n.wasWoken("p"), false)

		n.restart()
		n.restore(pod)
		equal(t, health(), ailing)
		n.unplug(n.plug(newPlugin("a b c")))
		equal(t, health(), "side/a=Unknown app/b=Unknown app/c=Unknown")

		p = n.plug(newPlugin("a !b"))
		n.release("p")
		n.relist(p, "a b c")
		equal(t, health(), ailing)
	})
}

func TestWithFailedDevices(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plug(newPlugin("a b c d"))
		n.run(newPod("p", "init=2", "app=2"))
		n.relist(p, "!a b !c d")
		seen := n.WithFailedDevices(&n.shown)
		equal(t, seen.Status.Allocatable.Name(gpu, resource.DecimalSI).Value(), 3)
		equal(t, n.offered(gpu), "2/4")
	})
}
