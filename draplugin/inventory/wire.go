package inventory

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"
	resourcev1 "k8s.io/api/resource/v1"

	"github.com/nodekit/nodekit/draplugin/inventory/apiv1"
)

// SiblingSocket returns where the agent looks for the inventory of a driver that
// doesn't serve it on its DRA endpoint: "dra.sock" has the sibling "dra.inv".
func SiblingSocket(endpoint string) string {
	return strings.TrimSuffix(endpoint, ".sock") + ".inv"
}

func encode(pools []Pool) (*apiv1.ListAndWatchResourcesResponse, error) {
	message := &apiv1.ListAndWatchResourcesResponse{}
	for _, pool := range pools {
		encoded := &apiv1.Pool{Name: pool.Name}
		for i := range pool.Slices {
			data, err := pool.Slices[i].Marshal()
			if err != nil {
				return nil, fmt.Errorf("pool %q, slice %d: %w", pool.Name, i, err)
			}
			encoded.Slices = append(encoded.Slices, data)
		}
		message.Pools = append(message.Pools, encoded)
	}
	return message, checkLimits(limit{proto.Size(message), MaxBytes, "bytes"})
}

// Decode returns the pools of a message, for an agent to [Validate]. It gives up
// as soon as they pass a limit.
func Decode(message *apiv1.ListAndWatchResourcesResponse) ([]Pool, error) {
	var (
		pools []Pool
		total size
	)
	for _, encoded := range message.GetPools() {
		if err := total.addPool(len(encoded.GetSlices())); err != nil {
			return nil, err
		}
		pool := Pool{Name: encoded.GetName(), Slices: make([]resourcev1.ResourceSliceSpec, len(encoded.GetSlices()))}
		for i, data := range encoded.GetSlices() {
			if err := decodeSlice(data, &pool.Slices[i], &total); err != nil {
				return nil, fmt.Errorf("pool %.253q, slice %d: %w", pool.Name, i, err)
			}
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

func decodeSlice(data []byte, slice *resourcev1.ResourceSliceSpec, total *size) error {
	if err := total.addSlice(len(data), 0); err != nil {
		return err
	}
	if err := slice.Unmarshal(data); err != nil {
		return fmt.Errorf("not a ResourceSliceSpec: %w", err)
	}
	return total.addSlice(0, len(slice.Devices))
}
