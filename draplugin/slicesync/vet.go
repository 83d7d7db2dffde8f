package slicesync

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/draplugin/inventory"
)

// offer is a slice as its driver describes it.
type offer struct {
	pool    string
	content content
}

// vettedSlice is what the API server would store of an offer.
type vettedSlice struct {
	content content
	dates   taintDates
}

// vettedSlices are the offers that the API server accepts. They don't change once made.
type vettedSlices map[offer]vettedSlice

// vet turns pools into what the API server would store, or says why it refuses
// them. It asks only about slices that are neither current nor spare. Even with an
// error, it returns those that were accepted.
//
// Without this, one bad attribute would stop a pool half-way through a change of
// generation, and a dropped field would rewrite the pool at each restart.
func (s *nodeSlices) vet(ctx context.Context, driver string, pools []inventory.Pool, current, spare vettedSlices) (wantedPools, vettedSlices, error) {
	dates := sync.OnceValue(func() taintDates {
		all := taintDates{}
		for _, slice := range current {
			maps.Copy(all, slice.dates)
		}
		return all
	})
	wanted := wantedPools{}
	vetted := vettedSlices{}
	for _, pool := range pools {
		slices := make([]content, len(pool.Slices))
		for i, spec := range pool.Slices {
			key := offer{pool.Name, contentOf(spec)}
			slice, ok := current[key]
			if !ok {
				slice, ok = spare[key]
			}
			if !ok {
				spec.Pool.Name = pool.Name
				got, err := s.dryRun(ctx, driver, spec)
				if err != nil {
					return nil, vetted, fmt.Errorf("pool %q, slice %d: %w", pool.Name, i, err)
				}
				dates().restore(&spec, got)
				slice = vettedSlice{contentOf(*got), datesOf(got)}
			}
			if slice.content == key.content {
				key.content = slice.content // They share memory.
			}
			slices[i] = slice.content
			vetted[key] = slice
		}
		wanted[pool.Name] = slices
	}
	return wanted, vetted, nil
}

// stored returns the driver's slices that the API server holds.
func (s *nodeSlices) stored(ctx context.Context, driver string) (vettedSlices, error) {
	vetted := vettedSlices{}
	return vetted, untilAnswered(ctx, "list the driver's ResourceSlices", func() error {
		list, err := s.api.List(ctx, s.selectDriver(driver))
		if err != nil {
			return err
		}
		for i := range list.Items {
			spec := &list.Items[i].Spec
			held := contentOf(*spec)
			vetted[offer{spec.Pool.Name, held}] = vettedSlice{held, datesOf(spec)}
		}
		return nil
	})
}

// dryRun returns what the API server would store of a slice.
func (s *nodeSlices) dryRun(ctx context.Context, driver string, spec resourcev1.ResourceSliceSpec) (*resourcev1.ResourceSliceSpec, error) {
	spec.Driver, spec.NodeName, spec.Pool.ResourceSliceCount = driver, &s.node, 1
	sent := &resourcev1.ResourceSlice{ObjectMeta: metav1.ObjectMeta{GenerateName: namePrefix(0, driver, s.node)}, Spec: spec}
	var got *resourcev1.ResourceSlice
	err := untilAnswered(ctx, "have a ResourceSlice validated", func() (err error) {
		got, err = s.create(ctx, sent, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	})
	if err != nil {
		return nil, nameDevice(err, spec.Devices)
	}
	if got.Spec.Size() < spec.Size() {
		logr.FromContextOrDiscard(ctx).Info("The API server drops the fields of a ResourceSlice whose features are off", "pool", spec.Pool.Name)
	}
	return &got.Spec, nil
}

// cannotHeal reports whether the API server has judged the request itself.
func cannotHeal(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err)
}

// nameDevice restates the API server's first complaint, which has only a device's index.
func nameDevice(err error, devices []resourcev1.Device) error {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || status.ErrStatus.Details == nil || len(status.ErrStatus.Details.Causes) == 0 {
		return err
	}
	cause := status.ErrStatus.Details.Causes[0]
	var index int
	if _, err := fmt.Sscanf(cause.Field, "spec.devices[%d]", &index); err != nil || index < 0 || index >= len(devices) {
		return fmt.Errorf("%s: %s", cause.Field, cause.Message)
	}
	_, field, _ := strings.Cut(cause.Field, "]")
	return fmt.Errorf("device %q: %s", devices[index].Name, strings.TrimLeft(field+": "+cause.Message, ".: "))
}
