package main

import (
	"os"
	"time"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

// measureDevices times pods with and without a device, in turns.
func measureDevices(t *run, agent contender) results {
	t.Cleanup(func() { t.must(os.Remove(zeroplugin.Checkpoint)) })
	node := testbed.NewCluster(t, testbed.ClusterOptions{}).AddNode(t, testbed.NodeOptions{Stopped: true})
	agent.start(node, t)
	node.WaitReady(t)
	c := newClient(t, node)
	zeroplugin.Start(t, zeroplugin.Options{IDs: []string{"zero-a", "zero-b"}, PreStart: true})
	zeroplugin.WaitOffered(t, node, 2, 2)

	creates := map[bool][]time.Duration{}
	for i := range 4 * tenthOfRepeats() {
		pod, hasDevice := idlePod(i), i%2 == 1
		if hasDevice {
			pod.Spec.Containers[0] = zeroplugin.Ask(pod.Spec.Containers[0], 1)
		}
		creates[hasDevice] = append(creates[hasDevice], timed(func() { c.create(pod); c.await(pod.Name, ready) }))
		settle()
		c.delete(pod.Name)
		settle()
	}
	with := percentile(50, creates[true])
	return results{deviceCreateToReady: with, deviceCost: 100 * with / percentile(50, creates[false])}
}
