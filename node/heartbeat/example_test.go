package heartbeat_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/nodekit/nodekit/node/heartbeat"
)

type wasmRuntime struct{}

func (wasmRuntime) Status(context.Context) (heartbeat.RuntimeStatus, error) {
	return heartbeat.RuntimeStatus{Version: "wasm://1.0"}, nil
}

// A node with a runtime of its own. Set Options.API to have it join a cluster.
func Example() {
	beat, err := heartbeat.New("edge-1", wasmRuntime{}, heartbeat.Options{
		NodeIPs: []netip.Addr{netip.MustParseAddr("192.0.2.1")},
		MaxPods: 500,
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _ = beat.Run(ctx) }()

	for changed := beat.Changed(); beat.NetworkReady() != nil; changed = beat.Changed() {
		<-changed
	}
	status := beat.Node().Status
	fmt.Println(beat.HostIPs(), status.Allocatable.Pods(), status.NodeInfo.ContainerRuntimeVersion)
	// Output: [192.0.2.1] 500 wasm://1.0
}
