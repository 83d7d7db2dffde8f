package certs

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"

	"github.com/nodekit/nodekit/internal/apiwatch"
	"github.com/nodekit/nodekit/internal/backoff"
)

const group = "certificates.k8s.io"

// versions are newest first. The types of v1beta1 have the fields of them all.
var versions = []string{"v1", "v1beta1", "v1alpha1"}

var retries = backoff.Policy{Initial: 100 * time.Millisecond, Max: 30 * time.Second}

// api reaches resources whose version depends on the API server.
type api struct {
	objects     dynamic.Interface
	resourcesOf func(ctx context.Context, groupVersion string) (*metav1.APIResourceList, error)
}

// find returns the newest version of a resource that is served.
func (a api) find(ctx context.Context, resource string) (schema.GroupVersionResource, error) {
	for _, version := range versions {
		candidate := schema.GroupVersion{Group: group, Version: version}
		served, err := a.resourcesOf(ctx, candidate.String())
		if apierrors.IsNotFound(err) {
			continue
		}
		if err != nil {
			return schema.GroupVersionResource{}, fmt.Errorf("discovering %s: %w", candidate, err)
		}
		if slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Name == resource }) {
			return candidate.WithResource(resource), nil
		}
	}
	return schema.GroupVersionResource{}, fmt.Errorf("the API server does not serve %s.%s", resource, group)
}

// collection is a resource in whichever version its last list found.
type collection struct {
	api                 api
	resource, namespace string
	found               atomic.Pointer[schema.GroupVersionResource]
}

func (c *collection) List(ctx context.Context, options metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	found, err := c.api.find(ctx, c.resource)
	if err != nil {
		return nil, err
	}
	c.found.Store(&found)
	return c.api.objects.Resource(found).Namespace(c.namespace).List(ctx, options)
}

func (c *collection) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return c.api.objects.Resource(*c.found.Load()).Namespace(c.namespace).Watch(ctx, options)
}

// follow calls tell with all the selected objects after each change, or with a failure, until ctx ends.
func follow[T any](ctx context.Context, c *collection, fieldSelector string, tell func([]T, error)) {
	store := cache.NewUndeltaStore(func(objects []any) { tell(decode[T](objects)) }, cache.MetaNamespaceKeyFunc)
	apiwatch.Follow(ctx, c, store, apiwatch.Options{
		Name:          c.resource,
		FieldSelector: fieldSelector,
		WatchLifetime: 30 * time.Minute,
		Retries:       retries,
		OnError:       func(err error) { tell(nil, err) },
	})
}

func decode[T any](objects []any) ([]T, error) {
	typed := make([]T, len(objects))
	for i, object := range objects {
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.(*unstructured.Unstructured).Object, &typed[i]); err != nil {
			return nil, err
		}
	}
	return typed, nil
}
