package csi

import (
	"context"
	"maps"
	"time"

	"github.com/go-logr/logr"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/internal/apiwatch"
	"github.com/nodekit/nodekit/internal/background"
)

type specsByName = map[string]*storagev1.CSIDriverSpec

// followDriverObjects keeps a copy of the cluster's CSIDrivers until ctx ends.
func (m *Manager) followDriverObjects(ctx context.Context) {
	apiwatch.Follow(ctx, driverObjectClient{m.storage.CSIDrivers()}, driverObjectStore{m}, apiwatch.Options{
		Name:          "csidrivers",
		Thrifty:       true,
		WatchLifetime: 30 * time.Minute,
		Retries:       apiRetries,
		OnError: func(err error) {
			logr.FromContextOrDiscard(ctx).V(1).Info("Can't follow the CSIDrivers; still trying", "err", err)
		},
	})
}

// driverObjectClient fails a blank list, which would give every driver the defaults.
type driverObjectClient struct {
	apiwatch.Client[*storagev1.CSIDriverList]
}

func (c driverObjectClient) List(ctx context.Context, options metav1.ListOptions) (*storagev1.CSIDriverList, error) {
	list, err := c.Client.List(ctx, options)
	if err == nil && list.ResourceVersion == "" {
		return nil, errBlankAnswer
	}
	return list, err
}

// driverObjectStore is the store of the reflector for CSIDrivers.
type driverObjectStore struct{ m *Manager }

func (s driverObjectStore) Add(item any) error { return s.Update(item) }

func (s driverObjectStore) Update(item any) error {
	object := item.(*storagev1.CSIDriver)
	return s.edit(func(specs specsByName) { specs[object.Name] = &object.Spec })
}

func (s driverObjectStore) Delete(item any) error {
	return s.edit(func(specs specsByName) { delete(specs, item.(*storagev1.CSIDriver).Name) })
}

func (s driverObjectStore) Replace(items []any, _ string) error {
	return s.edit(func(specs specsByName) {
		clear(specs)
		for _, item := range items {
			object := item.(*storagev1.CSIDriver)
			specs[object.Name] = &object.Spec
		}
	})
}

func (driverObjectStore) Resync() error { return nil }

func (s driverObjectStore) edit(edit func(specsByName)) error {
	m := s.m
	m.mu.Lock()
	defer m.mu.Unlock()
	old := m.driverObjects
	m.driverObjects = specsByName{}
	maps.Copy(m.driverObjects, old)
	edit(m.driverObjects)

	for name, d := range m.drivers {
		if old != nil && equality.Semantic.DeepEqual(old[name], m.driverObjects[name]) {
			continue
		}
		m.retryVolumesOf(name)
		for _, in := range d.instances {
			background.Notify(in.specChanged)
		}
	}
	return nil
}
