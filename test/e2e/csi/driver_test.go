//go:build e2e

package csi

import (
	"context"
	"errors"
	"testing"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"

func TestRegistration(t *testing.T) {
	w := newWorld(t)
	blank := w.waitRegistered(w.driverName(), false)
	check.Equal(t, "the CSINode's owner", blank.OwnerReferences[0].UID, w.node.Object(t).UID)
	check.Equal(t, "its annotations", blank.Annotations, map[string]string{v1.MigratedPluginsAnnotationKey: "kubernetes.io/aws-ebs,kubernetes.io/azure-disk," +
		"kubernetes.io/azure-file,kubernetes.io/cinder,kubernetes.io/gce-pd,kubernetes.io/portworx-volume,kubernetes.io/vsphere-volume"})

	w.startDriver(storagev1.CSIDriverSpec{})
	check.Equal(t, "its drivers", w.waitRegistered(w.driverName(), true).Spec.Drivers, []storagev1.CSINodeDriver{{
		Name: w.driverName(), NodeID: "id-of-" + w.node.Name, TopologyKeys: []string{binddriver.TopologyKey},
		Allocatable: &storagev1.VolumeNodeResources{Count: new(int32(binddriver.Limit))},
	}})
	node := w.node.Wait(t, "labelled", func(node *v1.Node) bool { return node.Labels[binddriver.TopologyKey] == "rack-1" })
	check.Equal(t, "the node IDs", node.Annotations[nodeIDAnnotation], `{"`+w.driverName()+`":"id-of-`+w.node.Name+`"}`)

	w.driver.Stop()
	w.waitRegistered(w.driverName(), false)
	node = w.node.Wait(t, "without node IDs", func(node *v1.Node) bool { return node.Annotations[nodeIDAnnotation] == "" })
	check.Equal(t, "the label", node.Labels[binddriver.TopologyKey], "rack-1")
}

func TestUpgradeBesideTheOldInstance(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet forgets a driver when any of its instances leaves")
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	w.claim("data")
	first, old := w.run(podWith("first", "data")), w.driver
	before := w.waitRegistered(w.driverName(), true)

	w.driver = binddriver.Start(t, w.node, old.Options)
	testbed.Eventually(t, "the new instance to be used", func(context.Context) error {
		if w.get("/stats/summary"); len(binddriver.Requests[*csiapi.NodeGetVolumeStatsRequest](w.driver)) == 0 {
			return errors.New("it has not been asked for stats")
		}
		return nil
	})
	old.Stop()
	second := w.run(podWith("second", "data"))
	w.node.StopAgent(t)
	w.node.StartAgent(t)
	w.remove(first, second)
	w.waitReleased()
	check.Equal(t, "the CSINode", w.waitRegistered(w.driverName(), true), before)
}

func TestBrokenDriverHoldsUpOnlyItsOwnPods(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	w.on("NodeStageVolume", hang)
	w.claim("hung")
	hung := w.create(podWith("hung", "hung"))
	waitRequests[*csiapi.NodeStageVolumeRequest](w, 1)

	late := binddriver.Options{Name: "late." + w.driverName()}
	w.describeDriver(late.Name, storagev1.CSIDriverSpec{})
	binddriver.Claim(t, cluster, late.Name, "late")
	waiting := w.create(podWith("waiting", "late"))
	waiting.WaitWarning(t, "driver name "+late.Name+" not found in the list of registered CSI drivers")
	w.wantNotStarted(waiting)
	binddriver.Start(t, w.node, late)
	waiting.WaitReady(t)
	w.remove(waiting)

	testbed.DiffersFromKubelet(t, "the kubelet says nothing of a call for two minutes")
	hung.WaitWarning(t, "NodeStageVolume of CSI driver "+w.driverName()+" has not answered")
	w.remove(hung)
	if !w.isInUse("hung") {
		t.Error("a volume that may be staged has left volumesInUse")
	}

	// The call ends as the driver crashes, so nobody knows how far it came.
	w.driver.Stop()
	w.driver = binddriver.Start(t, w.node, w.driver.Options)
	w.waitReleased()
	check.Equal(t, "calls to unstage", len(binddriver.Requests[*csiapi.NodeUnstageVolumeRequest](w.driver)), 1)
}
