package source_test

import (
	"context"
	"fmt"
	"log"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/store"
)

// Static pods need no API server. With Options.Client, the same store would also
// get the pods that are bound to the node.
func Example() {
	pods := store.New(nodekit.SourceAPI, nodekit.SourceFile)
	sources, err := source.New("node-1", pods, source.Options{ManifestPath: "testdata/valid/minimal.yaml"})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		if err := sources.Run(ctx); err != nil {
			log.Fatal(err)
		}
	}()

	<-pods.AllSynced()
	for snapshot := range pods.All() {
		pod := snapshot.Pod
		fmt.Printf("%s/%s from %s, restartPolicy %s\n", pod.Namespace, pod.Name, snapshot.Source, pod.Spec.RestartPolicy)
	}
	// Output: default/web-node-1 from file, restartPolicy Always
}
