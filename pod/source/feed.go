package source

import (
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// A Feed is a source of pods that the caller fills. Its pods are treated like
// manifests: they are defaulted and validated, named after the node, replaced when they
// change, and shown by mirror pods. Unlike static pods, they are critical only by their
// priority. It is safe for concurrent use.
type Feed struct {
	source *Source
	name   nodekit.PodSource

	mu sync.Mutex
	// pods are those in the store, by the names that the caller gave them.
	pods map[types.NamespacedName]*staticPod
}

// NewFeed adds a source to the store. Call it before anything runs. Until the first
// [Feed.Replace], the pods that an earlier agent ran for it are left alone, and nothing
// of unknown origin is cleaned up.
func (s *Source) NewFeed(name nodekit.PodSource) (*Feed, error) {
	if !name.Mirrored() || name.Static() || s.feeds.Has(name) {
		return nil, fmt.Errorf("source: the name %q is empty or taken", name)
	}
	s.feeds.Insert(name)
	s.store.AddSource(name)
	return &Feed{source: s, name: name}, nil
}

// Replace makes these the feed's pods, and removes all others. A pod that is invalid
// is named in the error, and its last good version stays. The rest take effect regardless.
func (f *Feed) Replace(pods ...*v1.Pod) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	var errs []error
	next := make(map[types.NamespacedName]*staticPod, len(pods))
	for _, pod := range pods {
		name := nameOf(pod)
		fill(&name.Namespace, metav1.NamespaceDefault)
		p, err := f.parse(pod)
		if next[name] != nil {
			errs = append(errs, fmt.Errorf("pod %s: it is given twice", name))
		} else if err == nil {
			next[name] = p
		} else {
			errs = append(errs, fmt.Errorf("pod %s: %w", name, err))
			if last := f.pods[name]; last != nil {
				next[name] = last
			}
		}
	}

	store := f.source.store
	for name, last := range f.pods {
		if p := next[name]; p == nil || p.hash != last.hash {
			store.Remove(last.pod.UID)
		}
	}
	for name, p := range next {
		if last := f.pods[name]; last == nil || p.hash != last.hash {
			store.Put(f.name, p.pod)
		}
	}
	f.pods = next
	f.source.markSynced(f.name)
	return errors.Join(errs...)
}

func (f *Feed) parse(pod *v1.Pod) (*staticPod, error) {
	content, err := json.Marshal(&v1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Labels: pod.Labels, Annotations: pod.Annotations,
		},
		Spec: pod.Spec,
	})
	if err != nil {
		return nil, err
	}
	parsed, err := parseManifest(content, f.source.nodeName, f.name)
	if err != nil {
		return nil, err
	}
	p := parsed.pods[0]
	if holder := f.source.store.Get(p.pod.UID); holder != nil && holder.Source != f.name {
		return nil, fmt.Errorf("metadata.uid: %s belongs to a pod from the source %q", p.pod.UID, holder.Source)
	}
	return p, nil
}
