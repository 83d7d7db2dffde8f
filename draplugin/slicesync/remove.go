package slicesync

import (
	"context"
	"fmt"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/draplugin/internal/calls"
	"github.com/nodekit/nodekit/internal/apicall"
)

// remove deletes the slices that are of no use while their driver is away.
func (s *nodeSlices) remove(ctx context.Context, driver string) error {
	list, err := s.api.List(ctx, s.selectDriver(driver))
	if err != nil {
		return fmt.Errorf("listing: %w", err)
	}
	kept := driverlessPools(list.Items)
	if len(kept) == 0 {
		return s.api.DeleteCollection(ctx, metav1.DeleteOptions{}, s.selectDriver(driver))
	}
	for i := range list.Items {
		slice := &list.Items[i]
		if kept[slice.Spec.Pool.Name] {
			continue
		}
		if err := s.api.Delete(ctx, slice.Name, metav1.DeleteOptions{}); err != nil && !apicall.IsAbsent(err) {
			return fmt.Errorf("deleting %s: %w", slice.Name, err)
		}
	}
	return nil
}

// driverlessPools returns the pools whose devices all work without a driver on the node.
// A pool stays or goes whole, because the scheduler can't use part of one.
func driverlessPools(all []resourcev1.ResourceSlice) map[string]bool {
	needs := map[string]calls.Need{}
	for i := range all {
		if spec := &all[i].Spec; len(spec.Devices) > 0 {
			needs[spec.Pool.Name] = max(needs[spec.Pool.Name], calls.Left(spec.SkipNodeOperations))
		}
	}
	driverless := map[string]bool{}
	for pool, need := range needs {
		if need == calls.None {
			driverless[pool] = true
		}
	}
	return driverless
}
