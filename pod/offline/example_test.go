package offline_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/offline"
	"github.com/nodekit/nodekit/pod/store"
)

type linkDown struct{}

func (linkDown) RoundTrip(*http.Request) (*http.Response, error) {
	return nil, errors.New("network is unreachable")
}

// A node has rebooted, and can't reach its API server. A whole one would also run package
// pod/source with the same client, and give the cache to pod/lifecycle as its first hook.
func Example() {
	root, err := os.MkdirTemp("", "offline")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(root)
	if err := os.CopyFS(root, os.DirFS("testdata/v1")); err != nil {
		log.Fatal(err)
	}
	api := &rest.Config{Host: "http://api", Transport: linkDown{}}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	pods := store.New()
	cache, err := offline.New("node-1", pods, api, offline.Options{RootDir: root, Patience: time.Millisecond})
	if err != nil {
		log.Fatal(err)
	}
	if err := cache.Load(ctx); err != nil {
		log.Fatal(err)
	}
	client, err := corev1.NewForConfig(cache.Config())
	if err != nil {
		log.Fatal(err)
	}
	done := make(chan error)
	go func() { done <- cache.Run(ctx) }()

	<-pods.MayStart(nodekit.SourceAPI)
	for snapshot := range pods.All() {
		fmt.Printf("%s is recalled: %t\n", snapshot.Pod.Name, snapshot.Recalled())
	}
	settings, err := client.ConfigMaps("shop").Get(ctx, "settings", metav1.GetOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(settings.Data)

	cancel()
	if err := <-done; err != nil {
		log.Fatal(err)
	}
	// Output:
	// till is recalled: true
	// map[currency:EUR]
}
