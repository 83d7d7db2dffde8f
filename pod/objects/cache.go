package objects

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	nodev1client "k8s.io/client-go/kubernetes/typed/node/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/nodeauth"
)

// requestTimeout bounds a read of a single object.
const requestTimeout = 30 * time.Second

// Client is the part of client-go's CoreV1Interface that a [Cache] uses.
type Client interface {
	corev1client.ConfigMapsGetter
	corev1client.SecretsGetter
	corev1client.ServicesGetter
}

// Options configure a [Cache]. The zero value works.
type Options struct {
	// RuntimeClasses is client-go's NodeV1Interface. Without it, a pod that names a
	// class gets no sandbox.
	RuntimeClasses nodev1client.RuntimeClassesGetter
	// Wake is called for a pod when something that it may be waiting for has
	// arrived: an object, or a key of one. It must not block.
	Wake func(types.UID)
}

// Cache holds the ConfigMaps and Secrets that pods refer to, and the cluster's
// Services. It is safe for concurrent use. What it returns is shared and must
// not be changed.
type Cache struct {
	client  Client
	wake    func(types.UID)
	watches background.Group
	classes runtimeClasses

	mu        sync.Mutex
	pods      map[types.UID]sets.Set[reference]
	entries   map[reference]*entry
	listeners []func(types.UID)
	services  serviceStore
}

var (
	_ nodekit.Preparer          = (*Cache)(nil)
	_ nodekit.PodUpdater        = (*Cache)(nil)
	_ nodekit.SandboxConfigurer = (*Cache)(nil)
	_ nodekit.Cleaner           = (*Cache)(nil)
)

// New returns an empty cache. The client may be nil.
func New(client Client, opts Options) (*Cache, error) {
	c := &Cache{
		client:  client,
		wake:    opts.Wake,
		classes: runtimeClasses{client: opts.RuntimeClasses, handlers: map[types.UID]string{}},
		pods:    map[types.UID]sets.Set[reference]{},
		entries: map[reference]*entry{},
	}
	if c.wake == nil {
		c.wake = func(types.UID) {}
	}
	c.services = serviceStore{cache: c, listed: make(chan struct{})}
	return c, nil
}

// Run keeps the watches open until ctx ends, and then returns nil. Call it once.
func (c *Cache) Run(ctx context.Context) error {
	if c.client != nil {
		c.watches.Go(c.services.follow)
	}
	c.watches.Run(ctx)
	return nil
}

// OnChange adds a function that is called for a pod when one of its ConfigMaps
// or Secrets has appeared, changed, or been gone for five seconds.
// The function must not block.
func (c *Cache) OnChange(listener func(pod types.UID)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listeners = append(c.listeners, listener)
}

// HookName implements [nodekit.Hook].
func (*Cache) HookName() string { return "objects" }

// PreparePod starts to follow what the pod refers to. It never fails: an object
// that can't be had is the concern of whoever asks for it.
func (c *Cache) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	if c.client != nil {
		c.setReferences(args.Pod.UID, referencesOf(args.Pod))
	}
	c.classes.prepare(ctx, args.Pod)
	if c.client != nil && !nodekit.IsMirrored(args.Pod) {
		// Just after the agent starts, this spares the pod a failed first attempt.
		await(ctx, c.services.listed)
	}
	return nil
}

// UpdatePod follows what a new ephemeral container refers to.
func (c *Cache) UpdatePod(_ context.Context, args nodekit.PodArgs) error {
	if c.client != nil {
		c.setReferences(args.Pod.UID, referencesOf(args.Pod))
	}
	return nil
}

// CleanUpPod closes the watches that no other pod needs.
func (c *Cache) CleanUpPod(_ context.Context, args nodekit.EndArgs) error {
	c.setReferences(args.UID, nil)
	c.classes.forget(args.UID)
	return nil
}

// setReferences replaces what a pod refers to. Nil forgets the pod.
func (c *Cache) setReferences(uid types.UID, references sets.Set[reference]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ref := range references.Difference(c.pods[uid]) {
		e := c.entries[ref]
		// An immutable object can still be deleted and made anew, which nothing
		// would have seen. A new pod must not get the old one.
		if e == nil || e.immutable() {
			e = c.follow(ref, e)
		}
		e.pods.Insert(uid)
	}
	for ref := range c.pods[uid].Difference(references) {
		if e := c.entries[ref]; e.pods.Delete(uid).Len() == 0 {
			e.stop()
			delete(c.entries, ref)
		}
	}
	if c.pods[uid] = references; references == nil {
		delete(c.pods, uid)
	}
}

// GetConfigMap returns a ConfigMap, or an error that apierrors.IsNotFound
// recognises if there is none. One that a pod refers to comes from the cache,
// after a wait of up to two seconds if it is still being read. Any other comes
// from the API server.
func (c *Cache) GetConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error) {
	object, err := c.get(ctx, reference{configMaps, namespace, name})
	if err != nil {
		return nil, err
	}
	return object.(*v1.ConfigMap), nil
}

// GetSecret is like GetConfigMap.
func (c *Cache) GetSecret(ctx context.Context, namespace, name string) (*v1.Secret, error) {
	object, err := c.get(ctx, reference{secrets, namespace, name})
	if err != nil {
		return nil, err
	}
	return object.(*v1.Secret), nil
}

// SecretValues returns the values of the cached Secrets that a pod refers to, for whoever
// must keep them out of a text. It does not wait.
func (c *Cache) SecretValues(pod types.UID) (values [][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ref := range c.pods[pod] {
		if secret, ok := c.entries[ref].object.(*v1.Secret); ok {
			values = slices.AppendSeq(values, maps.Values(secret.Data))
		}
	}
	return values
}

func (c *Cache) get(ctx context.Context, ref reference) (runtime.Object, error) {
	if c.client == nil {
		return nil, fmt.Errorf("can't read %s: this node has no API server", ref)
	}
	c.mu.Lock()
	e := c.entries[ref]
	c.mu.Unlock()
	if e == nil {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		object, err := nodeauth.Retry(ctx, apierrors.IsForbidden, func() (runtime.Object, error) {
			return ref.get(ctx, c.client)
		})
		if apierrors.IsNotFound(err) && !apicall.IsAbsent(err) {
			// Not wrapped: a proxy's 404 must never pass for a missing optional object.
			return nil, fmt.Errorf("can't read %s: %s", ref, err.Error())
		}
		return object, err
	}

	await(ctx, e.listed)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case e.object != nil:
		return e.object, nil
	case background.IsClosed(e.listed):
		return nil, apierrors.NewNotFound(schema.GroupResource{Resource: string(ref.kind)}, ref.name)
	case e.failure != nil:
		e.missed = true
		// Not wrapped: a failed list must never pass for a missing optional object.
		return nil, fmt.Errorf("can't read %s: %s", ref, e.failure.Error())
	default:
		e.missed = true
		return nil, fmt.Errorf("can't read %s: the API server has not answered yet", ref)
	}
}

// announce tells of a change for some pods, and wakes those that it may cure. The lock
// must not be held.
func (c *Cache) announce(changed, cured []types.UID) {
	c.mu.Lock()
	listeners := c.listeners
	c.mu.Unlock()
	for _, uid := range changed {
		for _, listener := range listeners {
			listener(uid)
		}
	}
	for _, uid := range cured {
		c.wake(uid)
	}
}

func (c *Cache) wakeAll() {
	c.mu.Lock()
	pods := slices.Collect(maps.Keys(c.pods))
	c.mu.Unlock()
	for _, uid := range pods {
		c.wake(uid)
	}
}

// await gives a first list a short while to arrive.
func await(ctx context.Context, listed <-chan struct{}) {
	if background.IsClosed(listed) {
		return
	}
	select {
	case <-listed:
	case <-ctx.Done():
	case <-time.After(nodeauth.MaxLag):
	}
}
