package inventory

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"

	resourcev1 "k8s.io/api/resource/v1"
)

// Pool is a set of devices that the scheduler sees as a whole.
type Pool struct {
	// Name must be unique among the driver's pools in the whole cluster, so it
	// usually is, or starts with, the node's name.
	Name string
	// Slices become one ResourceSlice each, and the scheduler prefers the earlier.
	// Leave out Driver, Pool and the fields that select nodes: the agent fills them in.
	Slices []resourcev1.ResourceSliceSpec
}

// Split makes a pool whose slices are within the API's limits. The pool may
// share memory with the arguments.
//
// Devices that fit in one slice keep their order, which is the scheduler's order
// of preference. More than that are placed by a hash of their names, whatever
// their order. So changing, adding or removing one device changes one slice,
// unless it makes the number of slices double or halve.
func Split(name string, devices []resourcev1.Device, counters ...resourcev1.CounterSet) Pool {
	pool := Pool{Name: name}
	for _, group := range groupDevices(devices) {
		pool.Slices = append(pool.Slices, resourcev1.ResourceSliceSpec{Devices: group})
	}
	for group := range slices.Chunk(counters, resourcev1.ResourceSliceMaxCounterSets) {
		pool.Slices = append(pool.Slices, resourcev1.ResourceSliceSpec{SharedCounters: group})
	}
	return pool
}

// groupDevices returns the fewest groups, a power of two, that each fit in a slice.
func groupDevices(devices []resourcev1.Device) [][]resourcev1.Device {
	if fits(devices) {
		return [][]resourcev1.Device{devices}
	}
	devices = slices.Clone(devices)
	slices.SortFunc(devices, func(a, b resourcev1.Device) int { return cmp.Compare(a.Name, b.Name) })
	hashes := make([]uint64, len(devices))
	for i := range devices {
		sum := sha256.Sum256([]byte(devices[i].Name))
		hashes[i] = binary.BigEndian.Uint64(sum[:])
	}
	count := uint64(2)
	for count*resourcev1.ResourceSliceMaxDevices < uint64(len(devices)) {
		count *= 2
	}
	for ; ; count *= 2 {
		groups := make([][]resourcev1.Device, count)
		for i, hash := range hashes {
			groups[hash%count] = append(groups[hash%count], devices[i])
		}
		// Devices of one name never part. Validate reports them.
		if count >= maxSlices || !slices.ContainsFunc(groups, func(g []resourcev1.Device) bool { return !fits(g) }) {
			return groups
		}
	}
}

// fits looks at the devices only if their number leaves a doubt.
func fits(devices []resourcev1.Device) bool {
	if len(devices) <= resourcev1.ResourceSliceMaxDevicesWithAdvancedFeatures {
		return true
	}
	return len(devices) <= resourcev1.ResourceSliceMaxDevices && len(devices) <= deviceLimit(devices)
}

// deviceLimit is how many devices the API allows in a slice that holds these.
func deviceLimit(devices []resourcev1.Device) int {
	if slices.ContainsFunc(devices, usesAdvancedFeatures) {
		return resourcev1.ResourceSliceMaxDevicesWithAdvancedFeatures
	}
	return resourcev1.ResourceSliceMaxDevices
}

func usesAdvancedFeatures(device resourcev1.Device) bool {
	for _, a := range device.Attributes {
		if len(a.IntValues)+len(a.BoolValues)+len(a.StringValues)+len(a.VersionValues) > 0 {
			return true
		}
	}
	return len(device.Taints)+len(device.ConsumesCounters) > 0
}
