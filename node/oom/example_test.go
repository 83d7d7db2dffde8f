package oom_test

import (
	"context"
	"log"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/events"
	"github.com/nodekit/nodekit/node/oom"
	"github.com/nodekit/nodekit/pod/store"
)

func Example() {
	ctx := context.Background()
	pods := store.New(nodekit.SourceAPI) // A source fills it, and package status adds the statuses.
	recorder, err := events.New("node-1", events.Options{})
	if err != nil {
		log.Fatal(err)
	}
	go recorder.Run(ctx) //nolint:errcheck // It returns nil.

	watcher, err := oom.New("node-1", pods, recorder, oom.Options{
		CgroupOfPod: func(pod *v1.Pod) string { return "/pods/" + string(pod.UID) },
		RootDir:     "/var/lib/kubelet",
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := watcher.Run(ctx); err != nil {
		log.Fatal(err)
	}
}
