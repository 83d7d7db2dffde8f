package eviction_test

import (
	"context"
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/eviction"
	"github.com/nodekit/nodekit/pod/store"
)

// fullNode stands in for stats.Provider. It has 64 MiB of memory left.
type fullNode struct {
	eviction.Stats // The disk is measured only if it has a threshold, or a pod has a limit.
	workingSets    map[types.UID]uint64
}

func (fullNode) NodeUsage() (statsapi.NodeStats, error) {
	return statsapi.NodeStats{Memory: &statsapi.MemoryStats{AvailableBytes: new(uint64(64 << 20)), WorkingSetBytes: new(uint64(4 << 30))}}, nil
}

func (n fullNode) PodUsage(pod *v1.Pod) (statsapi.PodStats, error) {
	return statsapi.PodStats{Memory: &statsapi.MemoryStats{WorkingSetBytes: new(n.workingSets[pod.UID])}}, nil
}

// firstVictim stands in for lifecycle.Control, and ends the example.
type firstVictim context.CancelFunc

func (stop firstVictim) EndPod(_ context.Context, uid types.UID, t nodekit.Termination) error {
	fmt.Printf("%s: %s\n", uid, t.Message)
	stop()
	return nil
}

func Example() {
	node := fullNode{workingSets: map[types.UID]uint64{"web": 1 << 30, "batch": 3 << 30}}
	pods := store.New()
	for uid := range node.workingSets {
		pods.Put(nodekit.SourceAPI, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}})
		pods.SetStatus(uid, &v1.PodStatus{Phase: v1.PodRunning})
	}

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	manager, err := eviction.New("node", pods, node, firstVictim(stop), eviction.Options{
		Thresholds: []eviction.Threshold{{Signal: eviction.MemoryAvailable, Level: eviction.Level{Amount: 100 << 20}}},
		OnPressure: func(condition v1.NodeConditionType, under bool) { fmt.Println(condition, under) },
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := manager.Run(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println("a new pod:", manager.AdmitPod(ctx, nodekit.AdmitArgs{Pod: &v1.Pod{}}))
	// Output:
	// MemoryPressure true
	// batch: The node was low on resource: memory. Threshold quantity: 100Mi, available: 64Mi. The pod was using 3Gi, and its request is 0.
	// a new pod: The node had condition: [MemoryPressure].
}
