package main

import (
	"context"
	"fmt"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"

	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed"
)

// states prints a line when a pod's summary changes. It holds the last one printed for each name.
type states map[string]string

func (s states) changed(pod *v1.Pod) {
	s.print(cache.MetaObjectToName(pod).String(), testbed.Summary(pod))
}

func (s states) gone(name string) {
	s.print(name, "gone")
	delete(s, name)
}

func (s states) print(name, summary string) {
	if s[name] != summary {
		s[name] = summary
		fmt.Printf("%s  %-24s  %s\n", time.Now().Format(time.TimeOnly), name, summary)
	}
}

// printFromAPIServer shows pods that no node has taken, too. It never returns.
func printFromAPIServer(cluster *testbed.Cluster) {
	s := states{}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(cluster.Client.CoreV1().RESTClient(), "pods", metav1.NamespaceAll, fields.Everything()),
		ObjectType:    &v1.Pod{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(pod any) { s.changed(pod.(*v1.Pod)) },
			UpdateFunc: func(_, pod any) { s.changed(pod.(*v1.Pod)) },
			DeleteFunc: func(pod any) {
				if name, err := cache.DeletionHandlingMetaNamespaceKeyFunc(pod); err == nil {
					s.gone(name)
				}
			},
		},
	})
	informer.RunWithContext(context.Background())
}

// printFromAgent uses the Pods gRPC API, which needs no control plane. It never returns.
func printFromAgent(node *testbed.Node) {
	// The socket may appear a moment after the agent's port; this many tries take a few seconds.
	const triesBeforeWarning = 8
	s, failures := states{}, 0
	for event, err := range podwatch.Follow(context.Background(), podwatch.SocketPath(node.RootDir)) {
		if err != nil {
			if failures++; failures == triesBeforeWarning {
				fmt.Fprintln(os.Stderr, "cannot show pod states, still trying:", err)
			}
			continue
		}
		failures = 0
		switch event.Type {
		case podwatch.Added, podwatch.Modified:
			s.changed(event.Pod)
		case podwatch.Deleted:
			s.gone(cache.MetaObjectToName(event.Pod).String())
		}
	}
}
