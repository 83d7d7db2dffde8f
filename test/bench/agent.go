package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

// client times each step from its API call to the watch event that shows its result.
type client struct {
	*run
	node   *testbed.Node
	pods   corev1.PodInterface
	events <-chan watch.Event
}

func newClient(t *run, node *testbed.Node) client {
	c := client{run: t, node: node, pods: node.Cluster.Client.CoreV1().Pods(node.Cluster.Namespace(t))}
	// The server cuts off a watcher that falls behind, as this one may on a busy machine.
	none, err := c.pods.List(context.Background(), metav1.ListOptions{})
	t.must(err)
	watcher, err := watchtools.NewRetryWatcherWithContext(context.Background(), none.ResourceVersion, &cache.ListWatch{WatchFuncWithContext: c.pods.Watch})
	t.must(err)
	t.Cleanup(watcher.Stop)
	c.events = watcher.ResultChan()
	return c
}

// newCrowdNode returns a node with room for the crowd, in a cluster of its own. Its agent is not started.
func newCrowdNode(t *run) *testbed.Node {
	return testbed.NewCluster(t, testbed.ClusterOptions{}).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.MaxPods, c.ClusterDNS = int32(*crowdSize)+1, []string{"10.96.0.10"}
	}})
}

func measureSingles(t *run, agent contender) results {
	node := newCrowdNode(t)
	agent.start(node, t)
	node.WaitReady(t)
	c := newClient(t, node)

	r := results{}
	time.Sleep(2 * time.Second)
	r[idleCPU] = millicores(t, max(*steadyTime/3, time.Second), node.AgentPID())[0]
	r[idleRSS], r[idleAnonymous] = memory(t, node.AgentPID())

	var creates, deletes, jobs, exits []time.Duration
	before := c.apiRequests()
	for i := range *repeats {
		t.pass()
		pod := idlePod(i)
		creates = append(creates, timed(func() { c.create(pod); c.await(pod.Name, ready) }))
		settle()
		deletes = append(deletes, timed(func() { c.delete(pod.Name) }))
		settle()
	}
	const ownRequests = 2
	r[requestsPerPod] = (c.apiRequests()-before)/float64(*repeats) - ownRequests

	for i := range jobRepeats() {
		t.pass()
		pod := jobPod(i)
		jobs = append(jobs, timed(func() {
			c.create(pod)
			exited := c.await(pod.Name, func(_ watch.EventType, pod *v1.Pod) bool {
				return testbed.ContainerStatus(pod, "main").State.Terminated != nil
			})
			seen := time.Now()
			exits = append(exits, seen.Sub(c.exitTime(exited)))
			if exited.Status.Phase != v1.PodSucceeded {
				c.await(pod.Name, func(_ watch.EventType, pod *v1.Pod) bool { return pod.Status.Phase == v1.PodSucceeded })
			}
		}))
		c.delete(pod.Name)
		settle()
	}
	t.pass() // The others' last job comes before this node's removal.
	r[createToReady], r[createToReadyP99] = percentile(50, creates), percentile(99, creates)
	r[deleteToGone], r[deleteToGoneP99] = percentile(50, deletes), percentile(99, deletes)
	r[initsAndJob], r[exitToStatus] = percentile(50, jobs), percentile(50, exits)
	return r
}

func ready(_ watch.EventType, pod *v1.Pod) bool { return testbed.IsReady(pod) }

func (c client) create(pod *v1.Pod) {
	pod.Spec.NodeName = c.node.Name
	_, err := c.pods.Create(context.Background(), pod, metav1.CreateOptions{})
	c.must(err)
}

func (c client) delete(name string) {
	c.must(c.pods.Delete(context.Background(), name, metav1.DeleteOptions{}))
	c.await(name, func(kind watch.EventType, _ *v1.Pod) bool { return kind == watch.Deleted })
}

// await skips events until one about a pod with that prefix meets the condition.
func (c client) await(prefix string, holds func(watch.EventType, *v1.Pod) bool) *v1.Pod {
	for limit := time.After(testbed.Patience); ; {
		select {
		case event := <-c.events:
			pod, ok := event.Object.(*v1.Pod)
			if !ok {
				c.Fatalf("the watch ended: %v", event.Object)
			}
			if strings.HasPrefix(pod.Name, prefix) && holds(event.Type, pod) {
				return pod
			}
		case <-limit:
			c.Fatalf("gave up waiting for %s", prefix)
		}
	}
}

// exitTime asks the runtime, because a status has only whole seconds.
func (c client) exitTime(pod *v1.Pod) time.Time {
	_, id, _ := strings.Cut(testbed.ContainerStatus(pod, "main").ContainerID, "://")
	response, err := c.node.Runtime.CRI.ContainerStatus(context.Background(), &runtimeapi.ContainerStatusRequest{ContainerId: id})
	c.must(err)
	return time.Unix(0, response.Status.FinishedAt)
}

var podRequests = regexp.MustCompile(`(?m)^apiserver_request_total\{.*resource="(?:pods|events|configmaps|secrets|serviceaccounts)".*\} (\S+)$`)

func (c client) apiRequests() (sum float64) {
	metrics, err := c.node.Cluster.Client.CoreV1().RESTClient().Get().AbsPath("/metrics").DoRaw(context.Background())
	c.must(err)
	for _, match := range podRequests.FindAllSubmatch(metrics, -1) {
		count, err := strconv.ParseFloat(string(match[1]), 64)
		c.must(err)
		sum += count
	}
	return sum
}

func (c client) saveProfile(dir, name, query string) {
	response, err := c.node.HTTPClient(c, "admin", "system:masters").Get(c.node.URL() + "/debug/pprof/" + query)
	c.must(err)
	defer response.Body.Close()
	profile, err := io.ReadAll(response.Body)
	c.must(err)
	c.must(os.WriteFile(filepath.Join(dir, name+".pprof"), profile, 0o644))
}
