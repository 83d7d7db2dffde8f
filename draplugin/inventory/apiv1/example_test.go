package apiv1_test

import (
	"fmt"
	"log"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/nodekit/nodekit/draplugin/inventory"
	"github.com/nodekit/nodekit/draplugin/inventory/apiv1"
)

// A driver that implements the service itself sends each slice in Kubernetes' protobuf encoding.
func Example() {
	spec := resourcev1.ResourceSliceSpec{Devices: []resourcev1.Device{{Name: "gpu-0"}}}
	slice, err := spec.Marshal()
	if err != nil {
		log.Fatal(err)
	}
	message := &apiv1.ListAndWatchResourcesResponse{Pools: []*apiv1.Pool{{Name: "node-1", Slices: [][]byte{slice}}}}

	// This is how the agent reads it.
	pools, err := inventory.Decode(message)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(pools[0].Name, pools[0].Slices[0].Devices[0].Name)
	// Output: node-1 gpu-0
}
