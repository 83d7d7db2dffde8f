package inventory_test

import (
	"fmt"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/nodekit/nodekit/draplugin/inventory"
)

func Example() {
	var devices []resourcev1.Device
	for i := range 200 {
		devices = append(devices, resourcev1.Device{Name: fmt.Sprintf("gpu-%d", i)})
	}
	pool := inventory.Split("node-1", devices)

	var server inventory.Server
	fmt.Println(len(pool.Slices), "slices:", server.Set(pool))

	devices[1].Name = "gpu-0"
	fmt.Println(server.Set(inventory.Split("node-1", devices)))
	// Output:
	// 2 slices: <nil>
	// pool "node-1": device "gpu-0" is listed twice
}
