package testbed

import (
	"context"
	"log"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// control runs a small controller until the test ends. It calls reconcile with a copy of each object of
// a resource, one at a time: at once after a change, and each second in case the last call failed.
// Errors go to the cluster's csi-controllers.log.
func control[T interface {
	runtime.Object
	metav1.Object
}](t TB, c *Cluster, client rest.Interface, resource string, reconcile func(context.Context, T) error) {
	t.Helper()
	path := c.logFile("csi-controllers")
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	must(t, err)
	logger := log.New(file, "", log.Ltime|log.Lmicroseconds)

	// The informer would complain on the terminal whenever a test stops the API server.
	ctx, cancel := context.WithCancel(logr.NewContext(context.Background(), logr.Discard()))
	handle := func(cached any) {
		object := cached.(T).DeepCopyObject().(T)
		ctx, cancel := context.WithTimeout(ctx, patience())
		defer cancel()
		if err := reconcile(ctx, object); err != nil {
			logger.Printf("%s %s: %v", resource, cache.MetaObjectToName(object), err)
		}
	}
	var example T
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client, resource, metav1.NamespaceAll, fields.Everything()),
		ObjectType:    example,
		ResyncPeriod:  time.Second,
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: handle, UpdateFunc: func(_, cached any) { handle(cached) }},
	})
	var running sync.WaitGroup
	running.Go(func() { informer.RunWithContext(ctx) })
	t.Cleanup(func() {
		cancel()
		running.Wait()
		file.Close()
	})
}
