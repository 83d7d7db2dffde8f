package deviceplugin_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
)

func TestNoDeviceIsInTwoPods(t *testing.T) {
	t.Parallel()
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			inBubble(t, func(t *testing.T, n *node) {
				w := &walk{node: n, random: rand.New(rand.NewPCG(seed, 0))}
				w.plugIn()
				w.earlier = n.readCheckpoint()
				for range 150 {
					w.step()
					synctest.Wait()
					w.check()
				}
				if w.starts < 10 {
					t.Errorf("only %d containers started, which proves little", w.starts)
				}
			})
		})
	}
}

// walk does random things to a node.
type walk struct {
	*node
	random  *rand.Rand
	plugin  *plugin
	pods    []*v1.Pod
	earlier []byte // a checkpoint
	made    int
	starts  int
}

func (w *walk) devices() (list string) {
	for i := range 10 {
		if w.random.IntN(8) == 0 {
			list += "!"
		}
		list += fmt.Sprintf("d%d@%d ", i, i%2)
	}
	return list
}

func (w *walk) plugIn() { w.plugin = w.plugPreferring(w.devices(), preferLast) }

func (w *walk) step() {
	switch roll := w.random.IntN(20); {
	case roll < 5 || len(w.pods) == 0:
		w.admitOne()
	case roll < 13:
		w.advance(w.pods[w.random.IntN(len(w.pods))])
	case roll < 16:
		i := w.random.IntN(len(w.pods))
		w.end(w.pods[i].UID)
		w.pods = slices.Delete(w.pods, i, i+1)
	case roll < 18:
		w.relist(w.plugin, w.devices())
	default:
		w.restart(w.damage)
		w.plugIn()
		w.admitOne()
		w.restore(w.pods...)
		for _, uid := range w.leftovers() {
			if !slices.ContainsFunc(w.pods, func(pod *v1.Pod) bool { return pod.UID == uid }) {
				w.end(uid)
			}
		}
	}
}

func (w *walk) admitOne() {
	shapes := [][]string{{"app=1"}, {"app=2"}, {"init=2", "app=1"}, {"init=1", "side=1", "app=1"}}
	w.made++
	pod := newPod(types.UID(fmt.Sprint("pod", w.made)), shapes[w.random.IntN(len(shapes))]...)
	w.near[string(pod.UID)+"/app"] = nodekit.NUMANodes(w.random.IntN(3))
	if w.admit(pod) == nil {
		w.pods = append(w.pods, pod)
	}
}

// advance starts those of a pod's containers that don't run, as far as it can.
func (w *walk) advance(pod *v1.Pod) {
	if w.isWait(w.prepare(pod)) {
		return
	}
	isNewSandbox := !w.runtime.sandboxes[pod.UID]
	for _, c := range containersOf(pod) {
		id := string(pod.UID) + "/" + c.Name
		if c.Name == "init" && !isNewSandbox {
			continue
		}
		if old := w.runtime.containers[id]; old != nil && old.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
			continue
		}
		ids, err := w.tryStart(pod, c.Name)
		if w.isWait(err) {
			return
		}
		w.starts++
		equal(w.t, int64(len(strings.FieldsFunc(ids, func(r rune) bool { return r == ',' }))), c.Resources.Limits.Name(gpu, "").Value())
		w.check()
		if c.Name == "init" {
			w.runtime.exit(id)
		}
	}
}

func (w *walk) isWait(err error) bool {
	if _, ok := errors.AsType[*nodekit.WaitError](err); ok {
		return true
	}
	must(w.t, err)
	return false
}

func (w *walk) damage() {
	current := w.readCheckpoint()
	switch w.random.IntN(7) {
	case 0:
		w.reboot()
	case 1:
		w.loseCheckpoint()
	case 2:
		w.writeCheckpoint(current[:w.random.IntN(len(current))])
	case 3, 4:
		// Only annotations can expose a stale checkpoint, so a kubelet's containers are left out of this.
		for _, c := range w.runtime.containers {
			if c.Annotations == nil && c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
				return
			}
		}
		w.writeCheckpoint(w.earlier)
	case 5:
		// It is as if a kubelet had started the containers, some with nothing to trace.
		w.loseCheckpoint()
		for id, c := range w.runtime.containers {
			c.Annotations = nil
			if strings.Contains(id, "3") {
				c.untraceable = true
			}
		}
	}
	w.earlier = current
}

// check compares what running containers were really given, and then the manager's account.
func (w *walk) check() {
	users := map[string]string{}
	for id, c := range w.runtime.containers {
		if c.State != runtimeapi.ContainerState_CONTAINER_RUNNING {
			continue
		}
		for device := range strings.SplitSeq(strings.TrimPrefix(c.env[0], "GPUS="), ",") {
			if other, used := users[device]; used && !strings.HasPrefix(other, c.PodSandboxId+"/") {
				w.t.Fatalf("%s and %s both run with %s", id, other, device)
			}
			users[device] = id
		}
	}
	holders := map[string]types.UID{}
	for _, pod := range w.pods {
		for _, c := range containersOf(pod) {
			for _, d := range w.AllocatedDevices(pod, &c) {
				if other, held := holders[d.ID]; held && other != pod.UID {
					w.t.Fatalf("%s and %s both hold %s", pod.UID, other, d.ID)
				}
				holders[d.ID] = pod.UID
			}
		}
	}
}
