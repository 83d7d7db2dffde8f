package core_test

import (
	"context"
	"log"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/agent/core"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// batchQueue is your own runtime. examples/processagent has a whole one.
var batchQueue lifecycle.Runtime

func Example() {
	ctx, cluster := context.Background(), &rest.Config{Host: "https://127.0.0.1:6443"}
	cfg, _, err := config.New(nil, config.Node{Name: "queue-1", RootDir: "/var/lib/queue-agent"})
	if err != nil {
		log.Fatal(err)
	}
	node, err := core.New(ctx, cfg, cluster, batchQueue, core.Options{
		// The pods run elsewhere, so this host's size says nothing.
		Capacity: v1.ResourceList{v1.ResourceCPU: resource.MustParse("512"), v1.ResourceMemory: resource.MustParse("2Ti")},
		Setup: func(_ context.Context, b *core.Builder) error {
			b.Node.Amend(func(node *v1.Node) { node.Labels["example.com/queue"] = "short" })
			return nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := node.Run(ctx); err != nil {
		log.Fatal(err)
	}
}
