package main

import (
	"context"
	"net/http"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

const pullTime = 2 * time.Second

// coldPod has an init container that works for 4 s and two app containers, each with an
// image of its own in a registry that takes pullTime for it.
func coldPod(t *run) *v1.Pod {
	registry := testbed.NewRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/manifests/") {
				time.Sleep(pullTime)
			}
			next.ServeHTTP(w, r)
		})
	})
	withImage := func(c v1.Container) v1.Container {
		c.Image = registry.Push(t, testbed.Image{Name: c.Name + ":1", Files: map[string]testbed.File{"/etc/name": {Content: c.Name}}})
		c.ImagePullPolicy = v1.PullIfNotPresent
		return c
	}
	pod := testbed.NewPod("cold", withImage(testbed.Idle("main")), withImage(testbed.Idle("other")))
	pod.Spec.InitContainers = []v1.Container{withImage(testbed.Shell("init", "sleep 4"))}
	return pod
}

func measureCold(t *run, agent contender) results {
	node, pod := newCrowdNode(t), coldPod(t)
	agent.start(node, t)
	node.WaitReady(t)
	c := newClient(t, node)
	c.create(idlePod(0)) // The first pod of a node pays for more than its own start.
	c.await(idlePod(0).Name, ready)
	settle()
	return results{coldStart: milliseconds(timed(func() { c.create(pod); c.await(pod.Name, ready) }))}
}

// measureColdFloor pulls the images one after another, and starts each container as soon as it may.
func measureColdFloor(t *run) results {
	b, pod := bare{t, testbed.NewRuntime(t, testbed.Containerd2)}, coldPod(t)
	b.start(idlePod(0), nil)
	settle()
	return results{coldStart: milliseconds(timed(func() {
		containers := append(pod.Spec.InitContainers, pod.Spec.Containers...)
		pulled := make(chan struct{}, len(containers))
		go func() {
			for _, c := range containers {
				_, err := b.runtime.CRI.PullImage(context.Background(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: c.Image}})
				b.must(err)
				pulled <- struct{}{}
			}
		}()
		b.start(pod, pulled)
	}))}
}
