package deviceplugin_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
)

func TestReuseWithinPod(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		containers []string
		want       string
	}{
		{[]string{"app1=1", "app2=2"}, "a b,c"},
		{[]string{"init=2", "app1=1", "app2=2"}, "a,b a b,c"},
		{[]string{"init1=3", "init2=1", "app=1"}, "a,b,c a a"},
		{[]string{"side=1", "init=2", "app=2"}, "a b,c b,c"},
		{[]string{"init1=1", "side=1", "init2=1", "app=2"}, "a a b b,c"},
	} {
		inBubble(t, func(t *testing.T, n *node) {
			n.plug(newPlugin("a b c"))
			equal(t, n.run(newPod("p", test.containers...)), test.want)
			refused(t, n.admit(newPod("q", "app=1")), "0 are free")
			n.end("p")
			equal(t, n.run(newPod("q", "app=3")), "a,b,c")
		})
	}
}

func TestAdmission(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plug(newPlugin("a b"))
		refused(t, n.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: newPod("greedy", "app1=1", "app2=2")}), "spec.containers[1] (app2)")
		refused(t, n.admit(newPod("huge", "app=1e30")), "2 are free")
		must(t, n.admit(newPod("first", "app=2")))
		equal(t, p.takeCalls(), nil)

		args := nodekit.ProposeArgs{Pod: newPod("next", "app=2")}
		refused(t, n.ProposePod(t.Context(), args), "0 are free")
		args.Leaving = sets.New[types.UID]("first")
		must(t, n.ProposePod(t.Context(), args))
		args.Arriving = []*v1.Pod{newPod("critical", "app=1")}
		refused(t, n.ProposePod(t.Context(), args), "1 are free")
		equal(t, n.leftovers(), []types.UID{"first"})

		// Neither a claim's resource nor one that no plugin has offered is the manager's business.
		other := newPod("other", "app=1")
		other.Spec.Containers[0].Resources.Limits["example.com/licence"] = resource.MustParse("1")
		other.Status.ExtendedResourceClaimStatus = &v1.PodExtendedResourceClaimStatus{
			RequestMappings: []v1.ContainerExtendedResourceRequest{{ContainerName: "app", ResourceName: gpu}},
		}
		equal(t, n.run(other), "")
	})
}

func TestDeviceFailsBeforeSandbox(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plug(newPlugin("a b"))
		pod := newPod("p", "app=1")
		must(t, n.admit(pod))
		n.relist(p, "!a b")
		equal(t, n.startAll(pod), "b")
		n.relist(p, "a !b")
		equal(t, n.startAll(pod), "b")
	})
}

func TestNUMAHints(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plug(newPlugin("a@0 b@0 c@1 d@1 !e@1 f"))
		n.run(newPod("other", "app=1"))
		pod := newPod("p", "init=1", "app1=1", "app2=1")
		hints := func(container *v1.Container, placed map[string]nodekit.NUMAAffinity) []nodekit.NUMAHint {
			hints, err := n.NUMAHints(t.Context(), nodekit.NUMAArgs{ProposeArgs: nodekit.ProposeArgs{Pod: pod}, Container: container, Placed: placed})
			must(t, err)
			return hints
		}
		want := func(amount, freeOn1 int64, near ...nodekit.NUMANodes) []nodekit.NUMAHint {
			supply := []nodekit.NUMASupply{{Nodes: 1, Free: 1, Total: 2}, {Nodes: 2, Free: freeOn1, Total: 3}}
			return []nodekit.NUMAHint{{Resource: gpu, Needs: []nodekit.NUMANeed{{Amount: amount, Supply: supply}}, Near: near}}
		}
		equal(t, hints(nil, nil), want(2, 2))
		equal(t, hints(containerOf(pod, "init"), nil), want(1, 2))
		placed := map[string]nodekit.NUMAAffinity{"init": {Nodes: 2}}
		equal(t, hints(containerOf(pod, "app1"), placed), want(1, 2, 2))
		placed["app1"] = placed["init"]
		equal(t, hints(containerOf(pod, "app2"), placed), want(1, 1))

		n.relist(p, "a b c")
		equal(t, hints(nil, nil), nil)
	})
}

func TestAlignment(t *testing.T) {
	t.Parallel()
	for count, want := range map[string]string{"1": "c", "3": "b,c,d", "4": "a,b,c,d"} {
		inBubble(t, func(t *testing.T, n *node) {
			n.plug(newPlugin("a b@0 c@1 d@1"))
			n.near["p/app"] = nodekit.NUMANode(1)
			equal(t, n.run(newPod("p", "app="+count)), want)
		})
	}
}

func (n *node) plugPreferring(devices string, prefer func(*api.ContainerPreferredAllocationRequest) []string) *plugin {
	p := newPlugin(devices)
	p.prefer = prefer
	return n.plug(p)
}

func TestPreferredAllocation(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plugPreferring("a b c d", preferLast)
		equal(t, n.run(newPod("p", "init=1", "app=2")), "d c,d")
		equal(t, n.run(newPod("no-choice", "app=2")), "a,b")
		equal(t, p.takeCalls(), []string{
			"prefer 1 of [a b c d] with []", "allocate [d]", "prefer 2 of [d a b c] with [d]", "allocate [c d]", "allocate [a b]",
		})
	})
}

func TestBadPreferenceIsDropped(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plugPreferring("a b c !d e", func(*api.ContainerPreferredAllocationRequest) []string { return []string{"x", "d", "e", "e", "c"} })
		equal(t, n.run(newPod("p", "app=1")), "e")
		equal(t, n.run(newPod("q", "app=2")), "b,c")
	})
}

func TestPreferenceKeepsOthersAligned(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := n.plugPreferring("a@0 b@0 c@1 d@1", preferLast)
		n.near["p/app"] = nodekit.NUMANode(0)
		equal(t, n.run(newPod("p", "app=1")), "b")
		n.end("p")
		p.takeCalls()
		n.near["p/app"] = nodekit.NUMANode(1)
		equal(t, n.run(newPod("p", "app=3")), "b,c,d")
		equal(t, p.takeCalls()[0], "prefer 3 of [c d a b] with [c d]")
		n.end("p")

		// The plugin would give d to a container that may go anywhere, but that is reserved for one that may not.
		placed := newPod("p", "app=2")
		must(t, n.admit(placed))
		equal(t, n.run(newPod("anywhere", "app=1")), "a")
		equal(t, n.startAll(placed), "c,d")
		n.end("p")
		n.end("anywhere")
		equal(t, n.run(newPod("p", "anywhere=1", "app=2")), "a c,d")
		n.end("p")

		// Nor may an init container leave its successor a device on another node.
		n.near["p/app"] = nodekit.NUMANode(0)
		equal(t, n.run(newPod("p", "init=1", "app=2")), "a a,b")
	})
}

func TestPreferenceInBurst(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		// The plugin wants pairs that admission's first fit cuts across.
		allAsked := make(chan struct{})
		n.plugPreferring("a1 b1 c1 a2 b2 c2", func(asked *api.ContainerPreferredAllocationRequest) []string {
			<-allAsked
			return slices.Sorted(slices.Values(asked.AvailableDeviceIDs))[:2]
		})
		pods := []*v1.Pod{newPod("p", "app=2"), newPod("q", "app=2"), newPod("r", "app=2")}
		for _, pod := range pods {
			must(t, n.admit(pod))
		}
		done := make(chan error)
		for _, pod := range pods {
			go func() { done <- n.prepare(pod) }()
		}
		synctest.Wait()
		close(allAsked)
		must(t, errors.Join(<-done, <-done, <-done))
		got := []string{n.held(pods[0], "app"), n.held(pods[1], "app"), n.held(pods[2], "app")}
		slices.Sort(got)
		equal(t, got, []string{"a1,a2", "b1,b2", "c1,c2"})
	})
}

func TestPreferencePassesOnNoFailedDevice(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		failed := make(chan struct{})
		p := n.plugPreferring("a b", func(*api.ContainerPreferredAllocationRequest) []string {
			<-failed
			return []string{"b"}
		})
		unlucky, other := newPod("unlucky", "app=1"), newPod("other", "app=1")
		must(t, errors.Join(n.admit(unlucky), n.admit(other)))
		done := make(chan error)
		go func() { done <- n.prepare(unlucky) }()
		synctest.Wait()
		n.relist(p, "!a b")
		close(failed)
		must(t, <-done)
		equal(t, n.startAll(other), "b")
	})
}

func TestPreStartContainer(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		var failure error
		p := newPlugin("a")
		p.preStart = func() error { return failure }
		n.plug(p)
		pod := newPod("p", "app=1")
		n.run(pod)
		n.start(pod, "app")
		equal(t, p.takeCalls(), []string{"allocate [a]", "prestart [a]", "prestart [a]"})

		failure = errors.New("reset failed")
		_, err := n.tryStart(pod, "app")
		waits(t, err, "the device plugin of example.com/gpu: PreStartContainer: reset failed")
		n.unplug(p)
		_, err = n.tryStart(pod, "app")
		waits(t, err, "waiting for the device plugin")
		equal(t, len(n.ended), 0)
	})
}

func (n *node) plugAnswering(devices string, response *api.AllocateResponse, err error) *plugin {
	p := newPlugin(devices)
	p.allocate = func(context.Context, []string) (*api.AllocateResponse, error) { return response, err }
	return n.plug(p)
}

func TestWholeAnswerAtEveryStart(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plugAnswering("a", answering(&api.ContainerAllocateResponse{
			Envs:        map[string]string{"OWN": "plugin", "NEW": "plugin"},
			Mounts:      []*api.Mount{{ContainerPath: "/own", HostPath: "/plugin"}, {ContainerPath: "/lib", HostPath: "/opt", ReadOnly: true}},
			Devices:     []*api.DeviceSpec{{ContainerPath: "/dev/x", HostPath: "/dev/a", Permissions: "rw"}, {HostPath: "/dev/b"}, {HostPath: "/dev/c"}},
			Annotations: map[string]string{"own": "plugin", "new": "plugin"},
			CdiDevices:  []*api.CDIDevice{{Name: "example.com/gpu=a"}, {Name: "example.com/gpu=a"}},
		}), nil)
		pod := newPod("p", "app=1")
		check := func() {
			t.Helper()
			must(t, n.prepare(pod))
			options := nodekit.ContainerOptions{
				Env:         []nodekit.EnvVar{{Name: "OWN", Value: "pod"}},
				Mounts:      []nodekit.Mount{{ContainerPath: "/own", HostPath: "/pod"}},
				Annotations: map[string]string{"own": "pod"},
			}
			must(t, n.configure(pod, "app", &options))
			delete(options.Annotations, "nodekit.devices")
			equal(t, options.Env, []nodekit.EnvVar{{Name: "OWN", Value: "pod"}, {Name: "NEW", Value: "plugin"}})
			equal(t, options.Mounts, []nodekit.Mount{{ContainerPath: "/own", HostPath: "/pod"}, {ContainerPath: "/lib", HostPath: "/opt", ReadOnly: true}})
			equal(t, options.Devices, []nodekit.Device{
				{ContainerPath: "/dev/x", HostPath: "/dev/a", Permissions: "rw"}, {ContainerPath: "/dev/b", HostPath: "/dev/b"}, {ContainerPath: "/dev/c", HostPath: "/dev/c"},
			})
			equal(t, options.Annotations, map[string]string{"own": "pod", "new": "plugin"})
			equal(t, options.CDIDevices, []string{"example.com/gpu=a"})
		}
		must(t, n.admit(pod))
		check()
		check()
		n.restart()
		n.plug(newPlugin("a"))
		n.restore(pod)
		check()
	})
}

func TestBadAnswers(t *testing.T) {
	t.Parallel()
	type answer = api.ContainerAllocateResponse
	for want, response := range map[string]*api.AllocateResponse{
		"container_responses is empty":   {},
		`envs["A=B"]`:                    answering(&answer{Envs: map[string]string{"A=B": ""}}),
		"mounts[0] needs both":           answering(&answer{Mounts: []*api.Mount{{HostPath: "/x"}}}),
		"devices[0].host_path is empty":  answering(&answer{Devices: []*api.DeviceSpec{{}}}),
		`devices[0].permissions is "rx"`: answering(&answer{Devices: []*api.DeviceSpec{{HostPath: "/x", Permissions: "rx"}}}),
		`cdi_devices[0].name is "gpu0"`:  answering(&answer{CdiDevices: []*api.CDIDevice{{Name: "gpu0"}}}),
	} {
		inBubble(t, func(t *testing.T, n *node) {
			n.plugAnswering("a", response, nil)
			pod := newPod("p", "app=1")
			must(t, n.admit(pod))
			fails(t, n.prepare(pod), "the device plugin of example.com/gpu: Allocate: "+want)
			equal(t, n.held(pod, "app"), "")
		})
	}
}

func TestRejectionFailsOnlyNewPod(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plugAnswering("a b", nil, errors.New("on fire"))
		fresh, old := newPod("fresh", "app=1"), newPod("old", "app=1")
		must(t, n.admit(fresh))
		n.restore(old)
		waits(t, n.prepare(fresh), "on fire")
		waits(t, n.prepare(old), "on fire")
		synctest.Wait()
		equal(t, n.ended, map[types.UID]nodekit.Termination{"fresh": {
			Reason: "UnexpectedAdmissionError", Message: "Pod was rejected: the device plugin of example.com/gpu: Allocate: on fire",
		}})
	})
}

// kubernetes/kubernetes#129249
func TestHungAllocate(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		p := newPlugin("a b")
		p.allocate = func(ctx context.Context, ids []string) (*api.AllocateResponse, error) {
			if ids[0] == "a" {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			return naming(ids), nil
		}
		n.plug(p)
		hung, done, began := newPod("hung", "app=1"), make(chan error), time.Now()
		must(t, n.admit(hung))
		go func() { done <- n.prepare(hung) }()
		synctest.Wait()
		equal(t, n.run(newPod("other", "app=1")), "b")
		equal(t, time.Since(began), 0)
		waits(t, <-done, "Allocate")
		equal(t, time.Since(began), 5*time.Minute)
		n.locked(func() {
			equal(t, n.events, []string{"The device plugin of example.com/gpu has not answered Allocate in 10s"})
		})

		// A plugin that dies in the call has not rejected the pod either.
		go func() { done <- n.prepare(hung) }()
		synctest.Wait()
		n.unplug(p)
		waits(t, <-done, "Allocate")
		n.plug(newPlugin("a b"))
		equal(t, n.startAll(hung), "a")
		equal(t, len(n.ended), 0)
	})
}

func TestNoStartUntilSaved(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a"))
		obstacle := filepath.Join(n.opts.Dir, ".kubelet_internal_checkpoint.new")
		must(t, os.Mkdir(obstacle, 0o700))
		pod := newPod("p", "app=1")
		must(t, n.admit(pod))
		fails(t, n.prepare(pod), "saving who has which devices")
		must(t, os.Remove(obstacle))
		equal(t, n.startAll(pod), "a")
	})
}
