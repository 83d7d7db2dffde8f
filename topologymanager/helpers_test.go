package topologymanager_test

import (
	"context"
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/topologymanager"
)

type nodes = nodekit.NUMANodes

// The -rapid.seed flag overrides this.
func init() { _ = flag.Set("rapid.seed", "1") }

var policies = []topologymanager.Policy{topologymanager.None, topologymanager.BestEffort, topologymanager.Restricted, topologymanager.SingleNUMANode}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func firstNodes(count int) nodes { return nodekit.NUMANode(count) - 1 }

// pairedDistance is that of a machine with two nodes in a socket, and four sockets on a board.
func pairedDistance(a, b int) int {
	switch {
	case a == b:
		return 10
	case a/2 == b/2:
		return 12
	case a/8 == b/8:
		return 21
	default:
		return 32
	}
}

func sysfsOf(all nodes, distance func(a, b int) int) fstest.MapFS {
	sysfs := fstest.MapFS{"devices/system/node/online": {Data: []byte(all.String())}}
	for a := range all.All() {
		var row []string
		for b := range all.All() {
			row = append(row, strconv.Itoa(distance(a, b)))
		}
		sysfs[fmt.Sprintf("devices/system/node/node%d/distance", a)] = &fstest.MapFile{Data: []byte(strings.Join(row, " ") + "\n")}
	}
	return sysfs
}

func configOf(policy topologymanager.Policy, closest bool) topologymanager.Config {
	return topologymanager.Config{Policy: policy, Options: map[string]string{"prefer-closest-numa-nodes": strconv.FormatBool(closest)}}
}

type hinterFunc func(nodekit.NUMAArgs) ([]nodekit.NUMAHint, error)

func (f hinterFunc) NUMAHints(_ context.Context, args nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) {
	return f(args)
}

func always(hints ...nodekit.NUMAHint) hinterFunc {
	return func(nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) { return hints, nil }
}

func newManager(config topologymanager.Config, sysfs fstest.MapFS, hinters ...nodekit.NUMAHinter) *topologymanager.Manager {
	return must(topologymanager.New(config, topologymanager.Options{Sysfs: sysfs, Hinters: func() []nodekit.NUMAHinter { return hinters }}))
}

// hintOf asks for an amount of a resource of which each node, from 0 up, has the same total.
func hintOf(name v1.ResourceName, amount, total int64, free ...int64) nodekit.NUMAHint {
	need := nodekit.NUMANeed{Amount: amount}
	for id, left := range free {
		need.Supply = append(need.Supply, nodekit.NUMASupply{Nodes: nodekit.NUMANode(id), Free: left, Total: total})
	}
	return nodekit.NUMAHint{Resource: name, Needs: []nodekit.NUMANeed{need}}
}

// newPod makes init containers of the names that begin with "init".
func newPod(uid string, containers ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid), Name: uid}}
	for _, name := range containers {
		if strings.HasPrefix(name, "init") {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, v1.Container{Name: name})
		} else {
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: name})
		}
	}
	return pod
}

func admit(m nodekit.Admitter, pod *v1.Pod) error {
	return m.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: pod})
}
