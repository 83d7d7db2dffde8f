package testbed

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"
)

// Pod is a test's handle on a pod in the API. It watches the pod until the test ends.
// The objects that its methods return are the caller's to change.
type Pod struct {
	Namespace, Name string
	// UID is empty if the handle follows a name, through every pod that bears it.
	UID types.UID

	cluster  *Cluster
	recorder *recorder
}

// CreatePod is [Cluster.CreatePod] for a pod bound to this node.
func (n *Node) CreatePod(t TB, pod *v1.Pod) *Pod {
	t.Helper()
	pod = pod.DeepCopy()
	pod.Spec.NodeName = n.Name
	return n.cluster(t).CreatePod(t, pod)
}

// CreatePod creates a pod, in the test's [Cluster.Namespace] unless it names another, and does not
// wait for it. When the test ends, the pod is deleted by force.
func (c *Cluster) CreatePod(t TB, pod *v1.Pod) *Pod {
	t.Helper()
	namespace := pod.Namespace
	if namespace == "" {
		namespace = c.Namespace(t)
	}
	ctx, cancel := patient()
	defer cancel()
	pods := c.Client.CoreV1().Pods(namespace)
	created, err := pods.Create(ctx, pod, metav1.CreateOptions{})
	must(t, err)
	t.Cleanup(func() {
		ctx, cancel := patient()
		defer cancel()
		// The pod may be gone, and the API server may be down.
		_ = pods.Delete(ctx, created.Name, metav1.DeleteOptions{
			GracePeriodSeconds: new(int64(0)),
			Preconditions:      metav1.NewUIDPreconditions(string(created.UID)),
		})
	})
	return c.follow(t, &Pod{Namespace: namespace, Name: created.Name, UID: created.UID}, created)
}

// FollowPod returns a handle on whichever pod has the name, now or later. It suits pods that
// others create, and deletes nothing.
func (c *Cluster) FollowPod(t TB, namespace, name string) *Pod {
	t.Helper()
	return c.follow(t, &Pod{Namespace: namespace, Name: name}, nil)
}

func (c *Cluster) follow(t TB, p *Pod, created *v1.Pod) *Pod {
	p.cluster = c
	p.recorder = newRecorder(p.api(), p.Name, created)
	t.Cleanup(func() {
		p.recorder.stop()
		if t.Failed() {
			t.Logf("%s", p.report())
		}
	})
	return p
}

func (p *Pod) api() corev1.PodInterface { return p.cluster.Client.CoreV1().Pods(p.Namespace) }

// String returns "namespace/name".
func (p *Pod) String() string { return p.Namespace + "/" + p.Name }

// Get reads the pod from the API server.
func (p *Pod) Get(t TB) *v1.Pod {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	pod, err := p.api().Get(ctx, p.Name, metav1.GetOptions{})
	must(t, err)
	return pod
}

// Update edits the pod, again if there is a conflict. Name a subresource, such as "status",
// "resize" or "ephemeralcontainers", to write through it.
func (p *Pod) Update(t TB, edit func(*v1.Pod), subresource ...string) {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	backoff := retry.DefaultRetry
	backoff.Steps = 100
	must(t, retry.RetryOnConflict(backoff, func() error {
		pod := p.Get(t)
		edit(pod)
		return p.cluster.Client.CoreV1().RESTClient().Put().
			Namespace(p.Namespace).Resource("pods").Name(p.Name).SubResource(subresource...).Body(pod).Do(ctx).Error()
	}))
}

// Delete asks for the pod to go, with its own grace period, and does not wait.
func (p *Pod) Delete(t TB) {
	t.Helper()
	p.delete(t, nil)
}

// DeleteWithGrace is [Pod.Delete] with another grace period. Zero removes the object at once.
func (p *Pod) DeleteWithGrace(t TB, seconds int64) {
	t.Helper()
	p.delete(t, &seconds)
}

func (p *Pod) delete(t TB, grace *int64) {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	must(t, p.api().Delete(ctx, p.Name, metav1.DeleteOptions{GracePeriodSeconds: grace}))
}

// Logs returns a container's log, through the API server and the agent.
func (p *Pod) Logs(t TB, container string) string {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	logs, err := p.api().GetLogs(p.Name, &v1.PodLogOptions{Container: container}).DoRaw(ctx)
	if err != nil {
		t.Fatalf("reading the log of %s in %s: %v: %s", container, p, err, logs)
	}
	return string(logs)
}

// Exec runs a shell script in a container with kubectl exec, and returns its standard output.
// The test fails if the script does; see [Cluster.TryKubectl] otherwise.
func (p *Pod) Exec(t TB, container, script string) string {
	t.Helper()
	return p.cluster.Kubectl(t, "exec", "--namespace="+p.Namespace, p.Name, "--container="+container, "--", "sh", "-c", script)
}

// Events returns the events about the pod so far, oldest first.
func (p *Pod) Events(t TB) []v1.Event {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	events, err := p.events(ctx)
	must(t, err)
	return events
}

// WaitEvent returns the first event about the pod that has the given reason.
func (p *Pod) WaitEvent(t TB, reason string) (event v1.Event) {
	t.Helper()
	eventually(t, fmt.Sprintf("a %s event about %s", reason, p), p.agent(), func(ctx context.Context) error {
		events, err := p.events(ctx)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(events, func(e v1.Event) bool { return e.Reason == reason })
		if i < 0 {
			return fmt.Errorf("it has %d others", len(events))
		}
		event = events[i]
		return nil
	})
	return event
}

func (p *Pod) events(ctx context.Context) ([]v1.Event, error) {
	about := fields.Set{"involvedObject.kind": "Pod", "involvedObject.name": p.Name}
	if p.UID != "" {
		about["involvedObject.uid"] = string(p.UID)
	}
	// The list is in order of name, and a name ends with the time of the event's creation.
	list, err := p.cluster.Client.CoreV1().Events(p.Namespace).List(ctx, metav1.ListOptions{FieldSelector: about.String()})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

// agent returns the agent of the pod's node, or nil if it has none.
func (p *Pod) agent() *process {
	versions, _ := p.recorder.since(0)
	if len(versions) == 0 {
		return nil
	}
	node, ok := p.cluster.nodesByName.Load(versions[len(versions)-1].pod.Spec.NodeName)
	if !ok {
		return nil
	}
	return node.(*Node).agent.Load()
}
