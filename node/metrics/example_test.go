package metrics_test

import (
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
)

func Example() {
	pods := store.New()
	m := metrics.New(pods)

	// Make the parts with options such as these.
	_ = lifecycle.Options{Observer: m}
	_ = rest.Config{WrapTransport: m.Transport}

	registry := prometheus.NewRegistry()
	registry.MustRegister(m, metrics.BuildInfo("v1.34.3"))

	pods.Put(nodekit.SourceAPI, &v1.Pod{Spec: v1.PodSpec{EphemeralContainers: make([]v1.EphemeralContainer, 2)}})
	families, err := registry.Gather()
	if err != nil {
		log.Fatal(err)
	}
	for _, family := range families {
		if family.GetName() == "kubelet_managed_ephemeral_containers" {
			fmt.Println(family.GetMetric()[0].GetGauge().GetValue())
		}
	}
	// Output: 2
}
