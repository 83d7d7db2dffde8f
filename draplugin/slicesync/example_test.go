package slicesync

import (
	"context"
	"fmt"
	"log"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/draplugin/inventory"
)

// Code in the agent publishes devices with no driver process and no gRPC.
func Example() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	slices := newAPIServer() // An agent has client-go's ResourceSlices() and Nodes().
	nodes := nodeGetter{slices}
	events, _ := slices.Watch(ctx, metav1.ListOptions{})

	controller, err := New("node-1", slices, nodes, Options{})
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = controller.Run(ctx) }()
	if err := controller.Publish(ctx, "fpga.example.com", inventory.Split("node-1", []resourcev1.Device{{Name: "fpga-0"}})); err != nil {
		log.Fatal(err)
	}

	slice := (<-events.ResultChan()).Object.(*resourcev1.ResourceSlice)
	fmt.Println(slice.Spec.Driver, slice.Spec.Devices[0].Name, "owned by", slice.OwnerReferences[0].Name)
	// Output: fpga.example.com fpga-0 owned by node-1
}
