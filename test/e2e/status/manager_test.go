//go:build e2e

package status

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/status"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// provider is package status on its own, with a node's rights on the real API server and no agent.
type provider struct {
	*status.Manager
	cluster *testbed.Cluster

	mu       sync.Mutex
	requests []string
}

const providerNode = "virtual"

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func newProvider(t *testing.T) *provider {
	p := &provider{cluster: testbed.SharedCluster(t)}
	config := rest.CopyConfig(p.cluster.ConfigFor(t, "system:node:"+providerNode, "system:nodes"))
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			p.mu.Lock()
			p.requests = append(p.requests, r.Method)
			p.mu.Unlock()
			return next.RoundTrip(r)
		})
	})
	manager, err := status.New(corev1.NewForConfigOrDie(config), status.Options{WriteTimeout: testbed.Patience})
	check.Must(t, err)
	p.Manager = manager
	done := make(chan error)
	go func() { done <- p.Run(t.Context()) }()
	t.Cleanup(func() { check.Must(t, <-done) })
	return p
}

func (p *provider) createPod(t *testing.T) *testbed.Pod {
	spec := testbed.NewPod("remote", testbed.Idle("main"))
	spec.Spec.NodeName = providerNode
	return p.cluster.CreatePod(t, spec)
}

func (p *provider) compute(pod *v1.Pod, phase nodekit.ContainerPhase) *v1.PodStatus {
	return status.Compute(status.Input{Pod: pod, Previous: p.Status(pod.UID), Now: time.Now(), State: &nodekit.PodState{
		Containers: []nodekit.ContainerState{{ID: nodekit.ContainerID{Runtime: "remote", ID: "1"}, Name: "main", Phase: phase}},
	}})
}

func (p *provider) expectRequests(t *testing.T, want ...string) {
	t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	check.Equal(t, "requests", p.requests, want)
}

func TestManagerAloneWritesOncePerChange(t *testing.T) {
	t.Parallel()
	p := newProvider(t)
	pod := p.createPod(t)
	for range 20 {
		seen := pod.Get(t)
		p.Observe(seen)
		running := p.compute(seen, nodekit.ContainerRunning)
		running.VolumeHealth = []v1.PodVolumeHealth{{Name: "unknown-to-this-server"}}
		p.SetStatus(seen, running)
		check.Equal(t, "field that the server drops", pod.WaitReady(t).Status.VolumeHealth, nil)
	}

	pod.Delete(t)
	seen := pod.Get(t)
	p.Observe(seen)
	p.SetStatus(seen, p.compute(seen, nodekit.ContainerExited))
	p.Finish(seen.UID)
	check.Equal(t, "last phase", pod.WaitGone(t).Status.Phase, v1.PodSucceeded)
	p.expectRequests(t, http.MethodPatch, http.MethodPatch, http.MethodDelete)
}

// kubernetes/kubernetes#82387, with a watch that never tells of the successor.
func TestManagerAloneSparesASuccessor(t *testing.T) {
	t.Parallel()
	p := newProvider(t)
	pod := p.createPod(t)
	old := pod.Get(t)
	p.Observe(old)
	pod.DeleteWithGrace(t, 0)
	successor := p.createPod(t)

	p.SetStatus(old, p.compute(old, nodekit.ContainerRunning))
	testbed.Eventually(t, "the manager to give the old pod up", func(context.Context) error {
		if kept := p.Status(old.UID); kept != nil {
			return fmt.Errorf("it is still %s", kept.Phase)
		}
		return nil
	})
	check.Equal(t, "versions of the successor", len(successor.History(t)), 1)
	p.expectRequests(t, http.MethodPatch)
}
