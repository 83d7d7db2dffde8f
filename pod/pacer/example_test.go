package pacer_test

import (
	"context"
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/pacer"
)

// On a node, package pod/lifecycle makes these calls.
func Example() {
	ctx := context.Background()
	busy := pacer.New(pacer.Options{Slots: 1, HasIdleCPU: func() bool { return false }})
	start := func(pod *v1.Pod) {
		if err := busy.ConfigureSandbox(ctx, nodekit.SandboxArgs{Pod: pod}); err != nil {
			log.Fatal(err)
		}
		fmt.Println(pod.UID, "may start")
	}
	start(&v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "hung"}})
	// This one waits until the first has lost its slot, after a second.
	start(&v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "web"}})
	// Output:
	// hung may start
	// web may start
}
