package slicesync

import resourcev1 "k8s.io/api/resource/v1"

// content is the encoded spec of a slice, less its driver, node and pool. The encoding
// sorts maps, so equal specs have equal content. That makes a large inventory small to
// keep and quick to compare.
type content string

func contentOf(spec resourcev1.ResourceSliceSpec) content {
	spec.Driver = ""
	spec.NodeName = nil
	spec.Pool = resourcev1.ResourcePool{}
	data, _ := spec.Marshal() // None of its fields can fail.
	return content(data)
}

func (c content) spec() (resourcev1.ResourceSliceSpec, error) {
	var spec resourcev1.ResourceSliceSpec
	err := spec.Unmarshal([]byte(c))
	return spec, err
}
