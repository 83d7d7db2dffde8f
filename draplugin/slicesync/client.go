package slicesync

import (
	"context"
	"errors"

	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
)

// client is what the resourceslice controller reads and writes through, in packed
// slices. It adds what that lacks: slices stay owned by the Node, even if someone
// edits the reference or makes the Node anew. It never answers NotFound, which would
// send the controller to the beta versions of the API.
type client struct {
	resourceclient.ResourceSliceInterface // nil: the controller calls only the methods below
	slices                                *nodeSlices
}

func (c client) Create(ctx context.Context, packed *resourcev1.ResourceSlice, opts metav1.CreateOptions) (*resourcev1.ResourceSlice, error) {
	slice, err := unpack(packed)
	if err == nil {
		slice, err = c.slices.create(ctx, slice, opts)
	}
	if err != nil {
		return nil, hideNotFound(err)
	}
	return pack(slice), nil
}

func (c client) Update(ctx context.Context, packed *resourcev1.ResourceSlice, opts metav1.UpdateOptions) (*resourcev1.ResourceSlice, error) {
	slice, err := unpack(packed)
	if err == nil {
		slice, err = c.slices.update(ctx, slice, opts)
	}
	if err != nil {
		return nil, hideNotFound(err)
	}
	return pack(slice), nil
}

func (c client) Delete(ctx context.Context, name string, opts metav1.DeleteOptions) error {
	if err := c.slices.api.Delete(ctx, name, opts); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

func (c client) List(ctx context.Context, opts metav1.ListOptions) (*resourcev1.ResourceSliceList, error) {
	list, err := c.slices.api.List(ctx, opts)
	if err != nil {
		return nil, hideNotFound(err)
	}
	for i := range list.Items {
		list.Items[i] = *c.observe(&list.Items[i])
	}
	return list, nil
}

func (c client) Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	source, err := c.slices.api.Watch(ctx, opts)
	if err != nil {
		return nil, hideNotFound(err)
	}
	// watch.Filter would leak its goroutine if it were stopped with an event in hand.
	events := make(chan watch.Event)
	proxy := watch.NewProxyWatcher(events)
	go func() {
		defer close(events)
		defer source.Stop()
		for {
			select {
			case event, open := <-source.ResultChan():
				if !open {
					return
				}
				if slice, ok := event.Object.(*resourcev1.ResourceSlice); ok {
					event.Object = c.observe(slice)
				}
				select {
				case events <- event:
				case <-proxy.StopChan():
				}
			case <-proxy.StopChan():
				return
			}
		}
	}()
	return proxy, nil
}

// observe prepares a slice for the controller's cache. The controller compares
// only specs, so a slice that has lost its owner is made to look out of date.
func (c client) observe(slice *resourcev1.ResourceSlice) *resourcev1.ResourceSlice {
	packed := pack(slice)
	if !c.slices.owned(slice) {
		packed.Spec.Pool.ResourceSliceCount = 0
	}
	return packed
}

func hideNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return errors.New(err.Error())
	}
	return err
}
