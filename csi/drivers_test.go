package csi

import (
	"context"
	"strings"
	"testing"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"

	"github.com/nodekit/nodekit"
)

func (b *bed) csiNode() *storagev1.CSINode {
	b.Helper()
	stored, err := b.client.StorageV1().CSINodes().Get(b.Context(), nodeName, metav1.GetOptions{})
	b.must(err)
	return stored
}

// wantNodeID checks both places that have the driver's ID for the node. "" is none.
func (b *bed) wantNodeID(id string) {
	b.Helper()
	var listed, wantAnnotation string
	for _, entry := range b.csiNode().Spec.Drivers {
		listed += entry.NodeID
	}
	if id != "" {
		wantAnnotation = `{"disks.example.com":"` + id + `"}`
	}
	b.equal("in the CSINode", listed, id)
	b.equal("in the annotation", b.node.Node().Annotations["csi.volume.kubernetes.io/nodeid"], wantAnnotation)
}

func topology(key, value string) *csiapi.Topology {
	return &csiapi.Topology{Segments: map[string]string{key: value}}
}

func TestBadDriversAreRefused(t *testing.T) {
	forEach(t, map[string]func(d *fakeDriver) (want string){
		"version":     func(d *fakeDriver) string { d.plugin.Versions = []string{"0.3.0", "10.0"}; return "needs 1.x" },
		"name":        func(d *fakeDriver) string { d.plugin.Name = "a/b"; return "DNS name" },
		"long name":   func(d *fakeDriver) string { d.plugin.Name = strings.Repeat("a.", 32) + "a"; return "63 bytes" },
		"no endpoint": func(d *fakeDriver) string { d.plugin.Endpoint = ""; return "endpoint is empty" },
		"no ID":       func(d *fakeDriver) string { d.info.NodeId = ""; return "node ID of 0 bytes" },
		"long ID":     func(d *fakeDriver) string { d.info.NodeId = strings.Repeat("a", 257); return "node ID of 257 bytes" },
		"failure":     func(d *fakeDriver) string { d.answer(getInfo, codes.Internal); return "NodeGetInfo" },
		"hang":        func(d *fakeDriver) string { d.answer(getInfo, codes.DeadlineExceeded); return "DeadlineExceeded" },
		"bad label":   func(d *fakeDriver) string { d.info.AccessibleTopology = topology("rack", "a b"); return "its topology" },
		"collision":   func(d *fakeDriver) string { d.info.AccessibleTopology = topology("zone", "west"); return "collides" },
	}, func(b *bed, spoil func(*fakeDriver) string) {
		b.node.edit(func(node *v1.Node) { node.Labels = map[string]string{"zone": "east"} })
		b.startAlone()
		want := spoil(b.driver)
		_, err := b.Register(b.Context(), b.driver.plugin)
		b.wantError(err, want)
		pass(aWhile)
		b.wantNodeID("")
	})
}

func TestADriverComesAndGoes(t *testing.T) {
	onBed(t, func(b *bed) {
		b.driver.info = &csiapi.NodeGetInfoResponse{NodeId: "machine", MaxVolumesPerNode: 8, AccessibleTopology: topology("zone", "east")}
		b.startAlone()
		deregister := b.register(b.driver)
		b.equal("entries", b.csiNode().Spec.Drivers, []storagev1.CSINodeDriver{{
			Name: driverName, NodeID: "machine", TopologyKeys: []string{"zone"}, Allocatable: &storagev1.VolumeNodeResources{Count: new(int32(8))},
		}})
		deregister()
		pass(time.Second)
		b.wantNodeID("machine") // It may only be restarting.
		pass(departureDelay)
		b.wantNodeID("")
		b.equal("labels", b.node.Node().Labels, map[string]string{"zone": "east"})
	})
}

func TestADriverThatLeftWhileNoAgentRanIsForgottenLate(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		b.stop()
		b.startAlone()
		b.wantNodeID("machine")
		pass(returnDelay)
		b.wantNodeID("")
	})
}

func TestAnUpgrade(t *testing.T) {
	forEach(t, map[string]bool{"the old instance registers first": true, "it registers last": false}, func(b *bed, oldFirst bool) {
		old := b.newDriver()
		old.plugin.Since, old.info.NodeId = time.Now().Add(-time.Hour), "former"
		b.startAlone()
		if !oldFirst {
			b.register(b.driver)
		}
		deregisterOld := b.register(old)
		if oldFirst {
			b.register(b.driver)
		}
		b.mustPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		b.wantCalls(stage, publish)

		deregisterOld()
		pass(aWhile)
		b.wantNodeID("machine")
		b.mustUnpublish("a")
		b.wantCalls(unpublish, unstage)
	})
}

func TestTheOldInstanceStandsInForOneThatHasCrashed(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		successor := b.newDriver()
		b.register(successor)
		successor.server.Stop()
		pass(time.Second)
		b.mustPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		b.wantCalls(stage, publish)
	})
}

func TestTheCSINodeOfAnOlderNodeIsReplaced(t *testing.T) {
	onBed(t, func(b *bed) {
		b.put(&storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: nodeName, OwnerReferences: []metav1.OwnerReference{{UID: "past"}}},
			Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: driverName, NodeID: "former"}}},
		})
		back := time.Now().Add(time.Second)
		b.client.PrependReactor("create", "csinodes", func(clienttesting.Action) (bool, runtime.Object, error) {
			return time.Now().Before(back), nil, apierrors.NewServiceUnavailable("later")
		})
		b.startAlone()
		b.wantError(b.Ready(), "not yet initialized")
		pass(aWhile)
		b.must(b.Ready())
		stored := b.csiNode()
		b.equal("owners", stored.OwnerReferences, []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: nodeName, UID: "present"}})
		b.equal("migrates EBS", strings.Contains(stored.Annotations["storage.alpha.kubernetes.io/migrated-plugins"], "kubernetes.io/aws-ebs,"), true)
		b.wantNodeID("")
	})
}

func TestAChangedNodeID(t *testing.T) {
	onBed(t, func(b *bed) {
		var stored string
		b.client.PrependReactor("update", "csinodes", func(action clienttesting.Action) (bool, runtime.Object, error) {
			var sent string
			for _, entry := range action.(clienttesting.UpdateAction).GetObject().(*storagev1.CSINode).Spec.Drivers {
				sent = entry.NodeID
			}
			if stored != "" && sent != "" && sent != stored {
				return true, nil, apierrors.NewInvalid(schema.GroupKind{}, nodeName, nil)
			}
			stored = sent
			return false, nil, nil
		})
		b.start()
		b.wantNodeID("machine")
		successor := b.newDriver()
		successor.info.NodeId = "renamed"
		b.register(successor)
		b.wantNodeID("renamed")
	})
}

func TestTheAttachLimit(t *testing.T) {
	forEach(t, map[string]*int64{"fixed": nil, "periodic": new(int64(3600))}, func(b *bed, period *int64) {
		ended := make(chan string, 10)
		b.options.EndPod = func(_ context.Context, pod types.UID, why nodekit.Termination) error {
			ended <- string(pod) + " " + why.Reason
			return nil
		}
		b.spec.NodeAllocatableUpdatePeriodSeconds = period
		b.driver.info.MaxVolumesPerNode = 8
		b.client.PrependReactor("update", "csinodes", func(action clienttesting.Action) (bool, runtime.Object, error) {
			b.equal("entries in an update", len(action.(clienttesting.UpdateAction).GetObject().(*storagev1.CSINode).Spec.Drivers), 1)
			return false, nil, nil
		})
		b.start()
		// lower checks what comes of a new limit once cause has happened.
		lower := func(limit int32, cause func()) {
			b.driver.edit(func() {
				b.driver.info = &csiapi.NodeGetInfoResponse{NodeId: "machine", MaxVolumesPerNode: int64(limit)}
			})
			cause()
			pass(0)
			if period == nil {
				limit = 8
			}
			b.equal("limit", *b.csiNode().Spec.Drivers[0].Allocatable.Count, limit)
		}
		lower(7, func() { pass(time.Hour) })
		lower(6, func() {
			b.node.edit(func(*v1.Node) {
				b.node.stalled = true
				b.node.attachError = &storagev1.VolumeError{Message: "full", ErrorCode: new(int32(codes.ResourceExhausted))}
			})
			b.wantError(b.tryPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce)), "could not attach the volume: full")
		})
		if period == nil {
			b.equal("pods ended", len(ended), 0)
		} else {
			b.equal("ended", <-ended, "a VolumeAttachmentLimitExceeded")
		}
	})
}

func TestABlankListOfCSIDriversIsNotBelieved(t *testing.T) {
	onBed(t, func(b *bed) {
		b.client.PrependReactor("list", "csidrivers", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, &storagev1.CSIDriverList{}, nil
		})
		b.start()
		b.wantError(b.tryPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce)), "has not been read yet")
		b.wantInUse()
	})
}
