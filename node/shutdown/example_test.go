package shutdown_test

import (
	"context"
	"fmt"
	"log"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/shutdown"
	"github.com/nodekit/nodekit/pod/store"
)

// announcer stands in for a lifecycle.Control.
type announcer struct{}

func (announcer) EndPod(_ context.Context, uid types.UID, _ nodekit.Termination) error {
	fmt.Println("ending", uid)
	return nil
}

func (announcer) WakeAll() {}

func Example() {
	pods := store.New(nodekit.SourceAPI)
	for uid, priority := range map[types.UID]int32{"web": 0, "network": shutdown.CriticalPriority} {
		pods.Put(nodekit.SourceAPI, &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{Priority: &priority}})
	}
	pods.MarkSynced(nodekit.SourceAPI)

	manager, err := shutdown.New("node-1", pods, announcer{}, shutdown.Options{Groups: []shutdown.Group{
		{Priority: 0, Period: 20 * time.Second},
		{Priority: shutdown.CriticalPriority, Period: 10 * time.Second},
	}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(manager.ShutDown(context.Background()))
	// Output:
	// ending web
	// ending network
	// <nil>
}
