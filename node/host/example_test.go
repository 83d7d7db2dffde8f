package host_test

import (
	"context"
	"log"

	"github.com/nodekit/nodekit/node/host"
)

// This example changes the machine that it runs on.
func Example() {
	ctx := context.Background()
	manager, err := host.New(host.Options{AgentCgroup: "/podruntime/kubelet", SystemCgroup: "/system"})
	if err != nil {
		log.Fatal(err)
	}
	if err := manager.Setup(ctx); err != nil {
		log.Fatal(err)
	}
	// Pods may start now.
	if err := manager.Run(ctx); err != nil {
		log.Fatal(err)
	}
}
