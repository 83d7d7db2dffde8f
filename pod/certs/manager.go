package certs

import (
	"context"
	"errors"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
)

// Options configure a [Manager]. The zero value works.
type Options struct {
	// Wake, if set, is called for a pod when something that it may be waiting for has come.
	// It must not block.
	Wake func(pod types.UID)
	// Recorder, if set, is told of certificates that are refused or overdue.
	Recorder nodekit.EventRecorder
}

// Manager holds pods' certificates. It is safe for concurrent use.
type Manager struct {
	api      api
	accounts corev1.ServiceAccountsGetter
	node     func() *v1.Node
	opts     Options

	mu        sync.Mutex
	listeners []func(types.UID)
	// bundles is nil while no pod uses one.
	bundles     *bundleWatch
	credentials map[types.UID]map[source]*credential
}

// New returns a manager, and makes no request. The function node returns the Node as the
// agent knows it, with a UID once it is registered, and must not block.
func New(config *rest.Config, node func() *v1.Node, opts Options) (*Manager, error) {
	if config == nil || node == nil {
		return nil, errors.New("certs: an API server and a node are required")
	}
	objects, objectsErr := dynamic.NewForConfig(config)
	versions, versionsErr := discovery.NewDiscoveryClientForConfig(config)
	accounts, accountsErr := corev1.NewForConfig(config)
	if err := errors.Join(objectsErr, versionsErr, accountsErr); err != nil {
		return nil, fmt.Errorf("certs: %w", err)
	}
	return newManager(api{objects, versions.ServerResourcesForGroupVersionWithContext}, accounts, node, opts), nil
}

func newManager(api api, accounts corev1.ServiceAccountsGetter, node func() *v1.Node, opts Options) *Manager {
	m := &Manager{api: api, accounts: accounts, node: node, opts: opts, credentials: map[types.UID]map[source]*credential{}}
	if opts.Wake != nil {
		m.OnChange(opts.Wake)
	}
	return m
}

// OnChange adds a function that is called for a pod when one of its certificates or
// bundles may have changed. The function must not block.
func (m *Manager) OnChange(listener func(pod types.UID)) {
	m.change(func() { m.listeners = append(m.listeners, listener) })
}

// Forget drops a pod's keys, and returns when all work for it has ended. The pod's other
// calls must have returned.
func (m *Manager) Forget(pod types.UID) {
	var stops []func()
	m.change(func() {
		for _, c := range m.credentials[pod] {
			stops = append(stops, c.stop)
		}
		delete(m.credentials, pod)
		if m.bundles != nil && m.bundles.pods.Delete(pod).Len() == 0 {
			stops = append(stops, m.bundles.stop)
			m.bundles = nil
		}
	})
	for _, stop := range stops {
		stop()
	}
}

func (m *Manager) change(edit func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
}

func (m *Manager) notify(pods ...types.UID) {
	var listeners []func(types.UID)
	m.change(func() { listeners = m.listeners })
	for _, listener := range listeners {
		for _, pod := range pods {
			listener(pod)
		}
	}
}

// start runs work that outlasts the call which needs it, and returns what ends it and waits for that.
func start(ctx context.Context, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}
