package contention_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/node/contention"
)

// This needs root, so its output is not checked.
func Example() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var pods []*v1.Pod // the node's, as from an informer

	monitor, err := contention.New(contention.Options{})
	if errors.Is(err, contention.ErrUnavailable) {
		log.Print("going on without it: ", err)
		return
	} else if err != nil {
		log.Print(err)
		return
	}
	prometheus.MustRegister(monitor)
	for _, pod := range pods {
		monitor.SetPod(pod, nil) // And again whenever it changes.
	}
	if err := monitor.Run(ctx); err != nil {
		log.Print(err)
	}
}

// Totals tell who has ever been in the way. Two readings tell who is now.
func ExampleStats_Since() {
	backup, batch := contention.PodRef{Namespace: "ops", Name: "backup"}, contention.PodRef{Namespace: "ml", Name: "batch"}
	earlier := contention.Stats{Offenders: []contention.Offender{
		{Pod: backup, Cost: contention.Cost{Delay: time.Minute}},
	}}
	later := contention.Stats{Offenders: []contention.Offender{
		{Pod: backup, Cost: contention.Cost{Delay: time.Minute + 20*time.Millisecond}},
		{Pod: batch, Cost: contention.Cost{Delay: 3 * time.Second}},
	}}

	for _, offender := range later.Since(earlier).Offenders {
		fmt.Println(offender.Pod, offender.Delay)
	}
	// Output:
	// ml/batch 3s
	// ops/backup 20ms
}
