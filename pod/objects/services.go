package objects

import (
	"context"
	"errors"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/internal/background"
)

// ListServices returns the Services of a namespace that have a cluster IP, in
// no order and with only their names, addresses and ports. It does not wait:
// until the first list has arrived it fails, and then every pod is woken.
func (c *Cache) ListServices(_ context.Context, namespace string) ([]*v1.Service, error) {
	if c.client != nil && !background.IsClosed(c.services.listed) {
		return nil, errors.New("the cluster's Services have not been read yet")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.services.index[namespace])), nil
}

// serviceStore is the store of the reflector for Services.
type serviceStore struct {
	cache  *Cache
	listed chan struct{}
	index  serviceIndex // guarded by the cache's lock
}

// serviceIndex holds Services by namespace, then by name.
type serviceIndex map[string]map[string]*v1.Service

func (x serviceIndex) put(service *v1.Service) {
	if x[service.Namespace] == nil {
		x[service.Namespace] = map[string]*v1.Service{}
	}
	x[service.Namespace][service.Name] = &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name},
		Spec:       v1.ServiceSpec{ClusterIP: service.Spec.ClusterIP, ClusterIPs: service.Spec.ClusterIPs, Ports: service.Spec.Ports},
	}
}

func (x serviceIndex) remove(service *v1.Service) {
	if delete(x[service.Namespace], service.Name); len(x[service.Namespace]) == 0 {
		delete(x, service.Namespace)
	}
}

func (s *serviceStore) follow(ctx context.Context) {
	services := s.cache.client.Services(metav1.NamespaceAll)
	newFeed("services", services, "spec.clusterIP!="+v1.ClusterIPNone)(ctx, s, func(error) {})
}

func (s *serviceStore) Add(item any) error { return s.Update(item) }

func (s *serviceStore) Update(item any) error {
	service := item.(*v1.Service)
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	if hasClusterIP(service) {
		s.index.put(service)
	} else {
		s.index.remove(service)
	}
	return nil
}

func (s *serviceStore) Delete(item any) error {
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	s.index.remove(item.(*v1.Service))
	return nil
}

func (s *serviceStore) Replace(items []any, _ string) error {
	index := serviceIndex{}
	for _, item := range items {
		if service := item.(*v1.Service); hasClusterIP(service) {
			index.put(service)
		}
	}
	s.cache.mu.Lock()
	s.index = index
	s.cache.mu.Unlock()
	if !background.IsClosed(s.listed) {
		close(s.listed)
		s.cache.wakeAll()
	}
	return nil
}

func (*serviceStore) Resync() error { return nil }

func hasClusterIP(service *v1.Service) bool {
	return service.Spec.ClusterIP != "" && service.Spec.ClusterIP != v1.ClusterIPNone
}
