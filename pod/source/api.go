package source

import (
	"context"
	"slices"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/apiwatch"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/trouble"
	"github.com/nodekit/nodekit/pod/store"
)

// maxReconnectDelay bounds how long the end of an outage goes unnoticed. client-go's
// own bound is a minute.
const maxReconnectDelay = 2 * time.Second

// apiSource passes what a reflector sees straight on: mirror pods to mirrors,
// and the rest to the store. Only the reflector's goroutine uses it.
type apiSource struct {
	log     logr.Logger
	store   *store.Store
	mirrors *mirrors
	trouble *trouble.Latch
	synced  func()

	known       map[types.NamespacedName]identity
	lastFailure string // since the last list
}

type identity struct {
	uid    types.UID
	mirror bool
}

func newAPISource(ctx context.Context, s *Source) *apiSource {
	return &apiSource{
		log: logr.FromContextOrDiscard(ctx), store: s.store, mirrors: s.mirrors, trouble: &s.apiTrouble,
		synced: func() { s.markSynced(nodekit.SourceAPI) },
		known:  map[types.NamespacedName]identity{},
	}
}

func (a *apiSource) run(ctx context.Context, client Client, nodeName string) {
	// A lagging server's list would not do, because running pods that it lacks are stopped.
	apiwatch.Follow(ctx, client.Pods(metav1.NamespaceAll), a, apiwatch.Options{
		Name:          "pods",
		FieldSelector: fields.OneTermEqualSelector("spec.nodeName", nodeName).String(),
		Retries:       backoff.Policy{Initial: 100 * time.Millisecond, Max: maxReconnectDelay},
		OnError: func(err error) {
			a.trouble.Fail("Can't get the node's pods from the API server", err, time.Time{})
			if err.Error() != a.lastFailure {
				a.lastFailure = err.Error()
				a.log.Error(err, "Can't get the node's pods from the API server; will keep trying")
			}
		},
	})
}

// Add, Update, Delete, Replace and Resync implement [cache.ReflectorStore].

func (a *apiSource) Add(obj any) error { return a.Update(obj) }

func (a *apiSource) Update(obj any) error {
	a.put(obj.(*v1.Pod))
	return nil
}

func (a *apiSource) Delete(obj any) error {
	a.remove(nameOf(obj.(*v1.Pod)))
	return nil
}

func (a *apiSource) Replace(list []any, _ string) error {
	pods := make([]*v1.Pod, len(list))
	listed := make(map[types.UID]bool, len(list))
	for i, obj := range list {
		pods[i] = obj.(*v1.Pod)
		listed[pods[i].UID] = true
	}
	a.store.EndRecall(listed)
	for name, known := range a.known {
		if !listed[known.uid] {
			a.remove(name)
		}
	}
	// If not all of them fit on the node, the oldest should be asked first.
	slices.SortStableFunc(pods, func(a, b *v1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	for _, pod := range pods {
		a.put(pod)
	}
	a.lastFailure = ""
	a.trouble.Clear()
	a.mirrors.markListed()
	a.synced()
	return nil
}

func (a *apiSource) Resync() error { return nil }

func (a *apiSource) put(received *v1.Pod) {
	name := nameOf(received)
	_, mirror := received.Annotations[v1.MirrorPodAnnotationKey]
	// Even a pod whose version is known goes to the store. After a restore of etcd that
	// proves nothing, and it shows the status writer that its last write is lost.
	current := identity{received.UID, mirror}
	if a.known[name].uid != current.uid {
		a.remove(name)
	}
	pod := *received
	pod.ManagedFields = nil
	if mirror {
		a.mirrors.observe(name, &pod)
	} else if holder := a.store.Get(pod.UID); holder != nil && holder.Source != nodekit.SourceAPI && !holder.Removed {
		a.log.Error(nil, "Ignoring a pod whose UID a static pod has taken", "pod", name, "staticPod", nameOf(holder.Pod))
		return
	} else {
		a.store.Put(nodekit.SourceAPI, &pod)
	}
	a.known[name] = current
}

func (a *apiSource) remove(name types.NamespacedName) {
	known, ok := a.known[name]
	delete(a.known, name)
	if known.mirror {
		a.mirrors.observe(name, nil)
	} else if ok {
		a.store.Remove(known.uid)
	}
}
