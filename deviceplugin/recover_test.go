package deviceplugin_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/deviceplugin"
)

func TestCheckpointContent(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a@1 b !c d"))
		n.run(newPod("p", "app=2"))
		must(t, n.admit(newPod("only-reserved", "app=1")))
		n.stop()
		var file struct{ Data json.RawMessage }
		must(t, json.Unmarshal(n.readCheckpoint(), &file))
		equal(t, string(file.Data), `{"PodDeviceEntries":[{"PodUID":"p","ContainerName":"app","ResourceName":"example.com/gpu",`+
			`"DeviceIDs":{"-1":["b"],"1":["a"]},"AllocResp":"CgsKBEdQVVMSA2EsYg=="}],"RegisteredDevices":{"example.com/gpu":["a","b","d"]}}`)
	})
}

// kubernetes/kubernetes#138446
func TestRestart(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a b c"))
		pod := newPod("p", "init=2", "app=1")
		n.run(pod)
		n.restart()
		equal(t, n.offered(gpu), "0/3")
		n.restore(pod)
		must(t, n.prepare(pod))
		equal(t, n.held(pod, "app"), "a")

		p := n.plug(newPlugin("!a b c"))
		equal(t, n.start(pod, "app"), "a")
		equal(t, n.run(newPod("q", "app=1")), "c")
		equal(t, p.takeCalls(), []string{"allocate [c]"})
	})
}

func TestEmptyAnswerIsRemembered(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plugAnswering("a", answering(&api.ContainerAllocateResponse{}), nil)
		pod := newPod("p", "app=1")
		n.run(pod)
		n.restart(n.reboot)
		p := n.plug(newPlugin("a"))
		n.restore(pod)
		n.startAll(pod)
		equal(t, p.takeCalls(), nil)
	})
}

func TestLeftoverPutsOffRefusal(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a@0"))
		n.run(newPod("deleted", "app=1"))
		n.restart()
		n.plug(newPlugin("a@0"))
		pod := newPod("p", "app=1")
		_, err := n.NUMAHints(t.Context(), nodekit.NUMAArgs{ProposeArgs: nodekit.ProposeArgs{Pod: pod}})
		waits(t, err, "waiting for pod deleted")
		waits(t, n.admit(pod), "waiting for pod deleted")
		equal(t, n.leftovers(), []types.UID{"deleted"})
		n.end("deleted")
		equal(t, n.wasWoken("p"), true)
		equal(t, n.run(pod), "a")
	})
}

// kubernetes/kubernetes#125579
func TestReboot(t *testing.T) {
	t.Parallel()
	for devices, want := range map[string]string{"b a": "a", "!a b": "b", "x y": "x"} {
		inBubble(t, func(t *testing.T, n *node) {
			n.plug(newPlugin("a b"))
			pod := newPod("p", "app=1")
			n.run(pod)
			n.restart(n.reboot)
			n.restore(pod)
			n.leftovers()
			pass(2 * grace)
			waits(t, n.prepare(pod), "waiting for the device plugin")
			n.wasWoken("p")
			n.plug(newPlugin(devices))
			equal(t, n.wasWoken("p"), true)
			equal(t, n.startAll(pod), want)
		})
	}
}

func TestDevicesGivenUpWakeOthers(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a b c"))
		big, small := newPod("big", "app=2"), newPod("small", "app=1")
		n.run(big)
		n.run(small)
		n.restart(n.reboot)
		n.restore(big, small)
		n.plug(newPlugin("a"))
		waits(t, n.prepare(small), "0 are free")
		n.wasWoken("small")
		waits(t, n.prepare(small), "0 are free")
		waits(t, n.prepare(big), "1 are free")
		equal(t, n.wasWoken("small"), true)
		equal(t, n.startAll(small), "a")
	})
}

func TestPodRestoredLateStillNeedsItsPlugin(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a"))
		pod := newPod("p", "app=1")
		n.run(pod)
		n.restart(n.reboot, n.loseCheckpoint)
		pass(2 * grace) // The API server is down.
		n.restore(pod)
		waits(t, n.prepare(pod), "waiting for the device plugin")
	})
}

// A device that turns out unhealthy is replaced only in a pod that is known to be stopped.
func TestPodThatMayRunKeepsFailedDevice(t *testing.T) {
	t.Parallel()
	for name, deed := range map[string]func(*node){
		"only a sandbox": func(n *node) { clear(n.runtime.containers) },
		"no runtime":     func(n *node) { n.opts.Runtime = nil },
		"once in doubt": func(n *node) {
			notes := `{"version":1,"state":{"doubtedPods":["p"]}}`
			must(n.t, os.WriteFile(filepath.Join(n.opts.RootDir, "nodekit", "devices.json"), []byte(notes), 0o600))
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, n *node) {
				n.plug(newPlugin("a b"))
				pod := newPod("p", "app=1")
				n.run(pod)
				n.restart(func() { deed(n) })
				n.plug(newPlugin("!a b"))
				n.restore(pod)
				must(t, n.prepare(pod))
				equal(t, n.held(pod, "app"), "a")
			})
		})
	}
}

func TestRebuildFromAnnotations(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(n *node, earlier []byte){
		"lost":      func(n *node, _ []byte) { n.loseCheckpoint() },
		"all lost":  func(n *node, _ []byte) { must(n.t, os.RemoveAll(n.opts.RootDir)) },
		"cut short": func(n *node, _ []byte) { n.writeCheckpoint(n.readCheckpoint()[:40]) },
		"altered": func(n *node, _ []byte) {
			n.writeCheckpoint(bytes.Replace(n.readCheckpoint(), []byte(`"PodUID":"p"`), []byte(`"PodUID":"x"`), 1))
		},
		"stale": func(n *node, earlier []byte) { n.writeCheckpoint(earlier) },
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, n *node) {
				n.plug(newPlugin("a b"))
				earlier, pod := n.readCheckpoint(), newPod("p", "app=1")
				n.run(pod)
				n.restart(func() { damage(n, earlier) })
				equal(t, n.leftovers(), []types.UID{"p"})
				p := n.plug(newPlugin("a b"))
				equal(t, n.run(newPod("q", "app=1")), "b")
				n.restore(pod)
				equal(t, n.startAll(pod), "a")
				equal(t, p.takeCalls(), []string{"allocate [b]"})
			})
		})
	}
}

func TestStaleCheckpointYieldsToWhatRuns(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.plug(newPlugin("a"))
		stopped, running := newPod("old", "app=1"), newPod("running", "app=1")
		n.run(stopped)
		earlier := n.readCheckpoint()
		n.end("old")
		n.run(running)
		n.restart(func() { n.writeCheckpoint(earlier) })
		n.plug(newPlugin("a b"))
		n.restore(stopped, running)
		equal(t, n.startAll(stopped), "b")
		equal(t, n.held(running, "app"), "a")
	})
}

func TestInitContainerBorrowsWhenItsRecordIsLost(t *testing.T) {
	t.Parallel()
	for _, later := range []string{"app=1", "side=1"} {
		inBubble(t, func(t *testing.T, n *node) {
			n.plug(newPlugin("a"))
			pod := newPod("p", "init=1", later)
			n.run(pod)
			delete(n.runtime.containers, "p/init")
			n.restart(n.loseCheckpoint)
			n.plug(newPlugin("a"))
			n.restore(pod)
			n.runtime.stopPod("p")
			equal(t, n.startAll(pod), "a a")
		})
	}
}

func TestKubeletContainerIsTracedByEnvironment(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		pod, plain, fresh := newPod("p", "app=2"), newPod("plain", "app=0"), newPod("fresh", "app=1")
		n.restart(n.loseCheckpoint, func() {
			n.runtime.add("p", "app", nil, "VISIBLE=a,c", "WORKERS=1")
			n.runtime.add("plain", "app", nil)
		})
		p := n.plug(newPlugin("a c 1"))
		n.restore(pod)
		must(t, n.prepare(pod))
		equal(t, n.held(pod, "app"), "a,c")
		n.wasWoken("fresh")
		waits(t, n.admit(fresh), "waiting for pod plain to be restored")
		n.restore(plain)
		equal(t, n.wasWoken("fresh"), true)
		equal(t, n.run(fresh), "1")

		// The plugin's answer was lost, so it is asked again for the same devices.
		equal(t, n.start(pod, "app"), "a,c")
		equal(t, p.takeCalls(), []string{"allocate [1]", "allocate [a c]"})
	})
}

func TestUntracedContainerWithholdsResource(t *testing.T) {
	t.Parallel()
	for name, env := range map[string]string{"none": "X=y", "too many": "X=b,c", "another pod's": "X=a"} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, n *node) {
				n.plug(newPlugin("a b c"))
				known, pod, fresh := newPod("known", "app=1"), newPod("p", "app=1"), newPod("fresh", "app=1")
				n.run(known)
				n.runtime.add("p", "app", nil, env)
				// The doubt outlasts a second restart, which finds an intact checkpoint.
				for _, deeds := range [][]func(){{n.loseCheckpoint}, nil} {
					n.restart(deeds...)
					n.plug(newPlugin("a b c"))
					n.restore(known, pod)
					must(t, n.prepare(pod))
					n.wasWoken("fresh")
					waits(t, n.admit(fresh), "container app of pod ns/p has")
				}
				equal(t, n.start(pod, "app"), "b")
				equal(t, n.wasWoken("fresh"), true)
				equal(t, n.run(fresh), "c")
			})
		})
	}
}

func TestUntracedInitContainerDoesNotHoldUpItsPod(t *testing.T) {
	t.Parallel()
	inBubble(t, func(t *testing.T, n *node) {
		n.restart(n.loseCheckpoint, func() { n.runtime.add("p", "init", nil) })
		n.plug(newPlugin("a"))
		pod := newPod("p", "init=1", "app=1")
		n.restore(pod)
		must(t, n.prepare(pod))
		n.runtime.exit("p/init")
		equal(t, n.start(pod, "app"), "a")
	})
}

func TestNotesFromLaterRelease(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	must(t, os.Mkdir(filepath.Join(n.opts.RootDir, "nodekit"), 0o700))
	must(t, os.WriteFile(filepath.Join(n.opts.RootDir, "nodekit", "devices.json"), []byte(`{"version":2}`), 0o600))
	m, err := deviceplugin.New(n.opts)
	must(t, err)
	fails(t, m.Run(t.Context()), "later release")
}
