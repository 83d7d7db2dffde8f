package slicesync

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
)

// nodeUIDLife lets a burst of writes share one look at the Node.
const nodeUIDLife = 2 * time.Second

// nodeSlices reaches the slices of one node.
type nodeSlices struct {
	api   resourceclient.ResourceSliceInterface
	nodes NodeGetter
	node  string

	mu      sync.Mutex
	nodeUID types.UID
	readAt  time.Time
}

func (s *nodeSlices) selectAll() metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(resourcev1.ResourceSliceSelectorNodeName, s.node).String()}
}

func (s *nodeSlices) selectDriver(driver string) metav1.ListOptions {
	opts := s.selectAll()
	opts.FieldSelector += "," + fields.OneTermEqualSelector(resourcev1.ResourceSliceSelectorDriver, driver).String()
	return opts
}

func (s *nodeSlices) create(ctx context.Context, slice *resourcev1.ResourceSlice, opts metav1.CreateOptions) (*resourcev1.ResourceSlice, error) {
	slice, err := s.withOwner(ctx, slice)
	if err != nil {
		return nil, err
	}
	return s.api.Create(ctx, slice, opts)
}

func (s *nodeSlices) update(ctx context.Context, slice *resourcev1.ResourceSlice, opts metav1.UpdateOptions) (_ *resourcev1.ResourceSlice, err error) {
	if !s.owned(slice) {
		if slice, err = s.withOwner(ctx, slice); err != nil {
			return nil, err
		}
	}
	return s.api.Update(ctx, slice, opts)
}

func (s *nodeSlices) owned(slice *resourcev1.ResourceSlice) bool {
	return slices.ContainsFunc(slice.OwnerReferences, func(owner metav1.OwnerReference) bool {
		return owner.APIVersion == "v1" && owner.Kind == "Node" && owner.Name == s.node
	})
}

func (s *nodeSlices) withOwner(ctx context.Context, slice *resourcev1.ResourceSlice) (*resourcev1.ResourceSlice, error) {
	s.mu.Lock()
	uid, fresh := s.nodeUID, time.Since(s.readAt) < nodeUIDLife
	s.mu.Unlock()
	if !fresh {
		node, err := s.nodes.Get(ctx, s.node, metav1.GetOptions{})
		if err != nil {
			return nil, fmt.Errorf("reading the Node, which owns the slices: %w", err)
		}
		uid = node.UID
		s.mu.Lock()
		s.nodeUID, s.readAt = uid, time.Now()
		s.mu.Unlock()
	}
	owned := *slice
	owned.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: s.node, UID: uid, Controller: new(true)}}
	return &owned, nil
}
