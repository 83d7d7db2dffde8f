package main

import (
	"context"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
)

const (
	driverName  = "bench.nodekit.test"
	idleVolumes = 100
)

// measureVolumes has a cluster of its own, because only it needs the controller manager.
func measureVolumes(t *run, agent contender) results {
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{Controllers: true})
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true})
	agent.start(node, t)
	node.WaitReady(t)
	c := newClient(t, node)

	testbed.Create(t, cluster.Client.StorageV1().CSIDrivers(), &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: driverName}})
	cluster.StartAttacher(t, driverName)
	// The claims of a driver that expands have to be read now and then.
	expands := []csi.NodeServiceCapability_RPC_Type{csi.NodeServiceCapability_RPC_EXPAND_VOLUME}
	driver := binddriver.Start(t, node, binddriver.Options{Name: driverName, Capabilities: expands})
	node.WaitCSIDriver(t, driverName)

	r := results{}
	c.measureStatefulPods(r)
	c.measureIdleVolumes(r, driver)
	return r
}

func (c client) measureStatefulPods(r results) {
	attachments, err := c.node.Cluster.Client.StorageV1().VolumeAttachments().Watch(context.Background(), metav1.ListOptions{})
	c.must(err)
	defer attachments.Stop()
	var creates, deletes []time.Duration
	for i := range tenthOfRepeats() {
		pod := idlePod(i)
		binddriver.Claim(c.run, c.node.Cluster, driverName, pod.Name)
		binddriver.Mount(pod, pod.Name)
		settleInTurn(i, tenthOfRepeats(), nodeStatusTick)
		creates = append(creates, timed(func() { c.create(pod); c.await(pod.Name, ready) }))
		settleInTurn(i, tenthOfRepeats(), nodeStatusTick)
		deletes = append(deletes, timed(func() {
			c.delete(pod.Name)
			for event := range attachments.ResultChan() {
				if event.Type == watch.Deleted {
					return
				}
			}
			c.Fatalf("the watch of attachments has ended")
		}))
	}
	r[volumeCreateToReady], r[volumeDeleteToDetached] = percentile(50, creates), percentile(50, deletes)
}

func (c client) measureIdleVolumes(r results, driver *binddriver.Driver) {
	pod := testbed.NewPod("hoarder", testbed.Idle("main"))
	for i := range idleVolumes {
		name := fmt.Sprint("hoard-", i)
		binddriver.Claim(c.run, c.node.Cluster, driverName, name)
		binddriver.Mount(pod, name)
	}
	c.create(pod)
	c.await(pod.Name, ready)
	time.Sleep(*steadyTime / 4)

	calls := func() int {
		return len(binddriver.Requests[proto.Message](driver)) - len(binddriver.Requests[*csi.NodeGetVolumeStatsRequest](driver))
	}
	before := calls()
	// A shorter time could fall between two reads of the claims.
	r[idleVolumesCPU] = millicores(c.run, max(*steadyTime, time.Minute), c.node.AgentPID())[0]
	r[idleVolumesCalls] = float64(calls() - before)
}
