package testbed

import (
	"context"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// version is a pod as it was at one time.
type version struct {
	pod  *v1.Pod
	seen time.Time
	gone bool // This was its last state.
}

// recorder keeps every version of the pods of one name, across restarts of the API server.
type recorder struct {
	pods corev1.PodInterface
	name string
	uid  types.UID // If set, other pods of the name are ignored.
	stop func()

	mu       sync.Mutex
	versions []version
	changed  chan struct{}
}

// newRecorder starts from the pod that was just created or, if that is nil, from the present.
func newRecorder(pods corev1.PodInterface, name string, created *v1.Pod) *recorder {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	r := &recorder{pods: pods, name: name, changed: make(chan struct{}), stop: func() { cancel(); wg.Wait() }}
	var from string
	if created != nil {
		r.uid, from = created.UID, created.ResourceVersion
		r.add(created, false)
	} else {
		from = r.list(ctx)
	}
	wg.Go(func() {
		for ctx.Err() == nil {
			if from != "" {
				r.watch(ctx, from)
			}
			select {
			case <-ctx.Done():
			case <-time.After(pollInterval()):
				from = r.list(ctx)
			}
		}
	})
	return r
}

// list records the present, and returns the resource version to watch from, or "" on failure.
func (r *recorder) list(ctx context.Context) string {
	list, err := r.pods.List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + r.name})
	if err != nil {
		return ""
	}
	if versions, _ := r.since(0); len(versions) > 0 {
		last := versions[len(versions)-1]
		if !last.gone && (len(list.Items) == 0 || list.Items[0].UID != last.pod.UID) {
			r.add(last.pod, true)
		}
	}
	for i := range list.Items {
		r.add(&list.Items[i], false)
	}
	return list.ResourceVersion
}

func (r *recorder) watch(ctx context.Context, from string) {
	w, err := r.pods.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + r.name, ResourceVersion: from})
	if err != nil {
		return
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		pod, ok := event.Object.(*v1.Pod)
		if !ok {
			return
		}
		r.add(pod, event.Type == watch.Deleted)
	}
}

func (r *recorder) add(pod *v1.Pod, gone bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	repeated := !gone && len(r.versions) > 0 && !isOlder(r.versions[len(r.versions)-1].pod, pod)
	if repeated || r.uid != "" && pod.UID != r.uid {
		return
	}
	r.versions = append(r.versions, version{pod: pod, seen: time.Now(), gone: gone})
	close(r.changed)
	r.changed = make(chan struct{})
}

// since returns the versions from an index on, and a channel that is closed when there are more.
func (r *recorder) since(index int) ([]version, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.versions[index:], r.changed
}

func isOlder(a, b *v1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order < 0
}
