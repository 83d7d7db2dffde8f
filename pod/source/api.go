package source

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
)

const (
	// requestTimeout bounds every call but the watch.
	requestTimeout = 30 * time.Second
	// maxReconnectDelay, plus up to half as much again, bounds how long the end of
	// an outage goes unnoticed. client-go's own bound is a minute.
	maxReconnectDelay = 2 * time.Second
)

// apiSource passes what a reflector sees straight on: mirror pods to mirrors,
// and the rest to the store. Only the reflector's goroutine uses it.
type apiSource struct {
	log     logr.Logger
	store   *store.Store
	mirrors *mirrors
	synced  func()

	known       map[types.NamespacedName]version
	lastFailure string // since the last list
}

type version struct {
	uid             types.UID
	resourceVersion string
	mirror          bool
}

func newAPISource(ctx context.Context, store *store.Store, mirrors *mirrors, synced func()) *apiSource {
	return &apiSource{
		log: logr.FromContextOrDiscard(ctx), store: store, mirrors: mirrors, synced: synced,
		known: map[types.NamespacedName]version{},
	}
}

func (a *apiSource) run(ctx context.Context, client Client, nodeName string) {
	ctx = logr.NewContext(ctx, a.log) // or the reflector would use klog's global logger
	backoff := wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: math.MaxInt, Cap: maxReconnectDelay}
	reflector := cache.NewReflectorWithOptions(podsOfNode(client, nodeName), &v1.Pod{}, a,
		cache.ReflectorOptions{Name: "pods", Logger: &a.log, Backoff: &backoff})
	_ = backoff.DelayWithReset(clock.RealClock{}, time.Minute).Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		err := reflector.ListAndWatchWithContext(ctx)
		if err != nil && ctx.Err() == nil && err.Error() != a.lastFailure {
			a.lastFailure = err.Error()
			a.log.Error(err, "Can't get the node's pods from the API server; will keep trying")
		}
		return false, nil
	})
}

// plainList keeps a reflector from streaming its lists. One node's pods are few,
// and while it waits to retry a stream, the reflector ignores cancellation.
type plainList struct{ *cache.ListWatch }

func (plainList) IsWatchListSemanticsUnSupported() bool { return true }

func podsOfNode(client Client, nodeName string) cache.ListerWatcher {
	pods := client.Pods(metav1.NamespaceAll)
	selector := fields.OneTermEqualSelector("spec.nodeName", nodeName).String()
	return plainList{&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			opts.FieldSelector = selector
			// "0" would accept a lagging server's list, and running pods that the
			// first list lacks are stopped.
			if opts.ResourceVersion == "0" {
				opts.ResourceVersion = ""
			}
			ctx, cancel := context.WithTimeout(ctx, requestTimeout)
			defer cancel()
			return pods.List(ctx, opts)
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			opts.FieldSelector = selector
			return pods.Watch(ctx, opts)
		},
	}}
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
	a.mirrors.markListed()
	a.synced()
	return nil
}

func (a *apiSource) Resync() error { return nil }

func (a *apiSource) put(received *v1.Pod) {
	name := nameOf(received)
	_, mirror := received.Annotations[v1.MirrorPodAnnotationKey]
	current := version{received.UID, received.ResourceVersion, mirror}
	switch known := a.known[name]; {
	case known == current && current.resourceVersion != "": // fake clients have no versions
		return
	case known.uid != current.uid:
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
