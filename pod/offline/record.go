package offline

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/internal/podstatus"
)

// record is the content of a pod's file. Its lists are in order, so that equal records encode alike.
type record struct {
	Pod  *v1.Pod         `json:"pod"`
	Node json.RawMessage `json:"node,omitempty"`
	// Listed names the resources of which Objects has all that concern the pod.
	Listed       []resource                  `json:"listed,omitempty"`
	Objects      []savedObject               `json:"objects,omitempty"`
	Tokens       []savedToken                `json:"tokens,omitempty"`
	Certificates map[string]savedCertificate `json:"certificates,omitempty"`
	Images       []string                    `json:"images,omitempty"`
	// HasDirectory means that the pod's own directory stays until the pod has ended. If that
	// has gone, an agent that kept no cache, such as a kubelet, has seen the end.
	HasDirectory bool `json:"hasDirectory,omitempty"`
}

type savedObject struct {
	ref
	// Object is nil if the API server has none of that name.
	Object json.RawMessage `json:"object,omitempty"`
}

// recordOf returns what an admitted pod's file should hold. The caller holds the lock.
func (c *Cache) recordOf(e *entry) *record {
	r := &record{Pod: essenceOfPod(e.pod, e.status), Certificates: maps.Clone(e.certificates), Images: sets.List(e.images)}
	// A pod that comes back after a shutdown loses its directory. See [Cache.write] for the rest.
	r.HasDirectory = !podstatus.Terminal(e.snapshot.Status)
	c.cluster.addShare(r, e.needs.shared)
	for name, object := range e.objects {
		r.Objects = append(r.Objects, savedObject{name, object})
	}
	slices.SortFunc(r.Objects, func(a, b savedObject) int { return compareRefs(a.ref, b.ref) })
	r.Tokens = slices.SortedFunc(maps.Values(e.tokens), func(a, b savedToken) int {
		return cmp.Or(cmp.Compare(a.Audience, b.Audience), cmp.Compare(a.Seconds, b.Seconds))
	})
	return r
}

// restore fills a new entry from its file.
func (e *entry) restore(f file) {
	r := f.record
	e.recallable, e.savedAt, e.written = true, f.modified, sha256.Sum256(f.content)
	e.hasDirectory = r.HasDirectory
	e.pod, e.status = r.Pod, essenceOfStatus(&r.Pod.Status)
	e.certificates, e.images = r.Certificates, sets.New(r.Images...)
	for _, object := range r.Objects {
		if !object.Resource.isListed() {
			put(&e.objects, object.ref, object.Object)
		}
	}
	for _, token := range r.Tokens {
		put(&e.tokens, token.tokenKey, token)
	}
}
