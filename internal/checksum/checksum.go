// Package checksum computes the checksums of the kubelet's state files.
package checksum

import (
	"hash/fnv"
	"strings"

	"k8s.io/utils/dump"
)

// Of hashes a dump of a Go value, type names and all. So the value must have the fields of
// the kubelet's own, and kubeletTypes must turn the names of its types into the kubelet's.
func Of[T any](value T, kubeletTypes *strings.Replacer) uint32 {
	hash := fnv.New32a()
	_, _ = kubeletTypes.WriteString(hash, dump.ForHash(value)) // A hash takes any write.
	return hash.Sum32()
}
