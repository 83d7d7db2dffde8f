package slicesync

import (
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceslice"
)

// content is the encoded spec of a slice, less its driver, node and pool. The
// encoding sorts maps, so equal specs have equal content.
//
// It is all that the resourceslice controller sees of a slice. At each change that
// controller copies every device, compares each by reflection, and validates the
// whole inventory once for each pool. A string makes all of that cheap, and its two
// copies of the inventory small. It travels in PartitionTypeAttribute, the one string
// that the controller compares and passes on without looking into it.
type content string

func contentOf(spec resourcev1.ResourceSliceSpec) content {
	spec.Driver, spec.NodeName, spec.Pool = "", nil, resourcev1.ResourcePool{}
	data, _ := spec.Marshal() // None of its fields can fail.
	return content(data)
}

func (c content) slice() resourceslice.Slice {
	return resourceslice.Slice{PartitionTypeAttribute: new(resourcev1.FullyQualifiedName(c))}
}

// pack returns a slice as the resourceslice controller sees it.
func pack(slice *resourcev1.ResourceSlice) *resourcev1.ResourceSlice {
	packed := *slice
	packed.ManagedFields = nil
	packed.Spec = resourcev1.ResourceSliceSpec{Driver: slice.Spec.Driver, NodeName: slice.Spec.NodeName, Pool: slice.Spec.Pool}
	packed.Spec.PartitionTypeAttribute = contentOf(slice.Spec).slice().PartitionTypeAttribute
	return &packed
}

// unpack undoes pack.
func unpack(packed *resourcev1.ResourceSlice) (*resourcev1.ResourceSlice, error) {
	slice := *packed
	slice.Spec = resourcev1.ResourceSliceSpec{}
	err := slice.Spec.Unmarshal([]byte(*packed.Spec.PartitionTypeAttribute))
	slice.Spec.Driver, slice.Spec.NodeName, slice.Spec.Pool = packed.Spec.Driver, packed.Spec.NodeName, packed.Spec.Pool
	return &slice, err
}
