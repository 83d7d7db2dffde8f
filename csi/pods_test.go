package csi

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestAVolumesWay(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		b.node.edit(func(*v1.Node) { b.node.stalled = true })
		b.wantError(b.tryPublish(newPod("a"), pv), "has not been attached")
		b.wantInUse("disk")
		b.wantCalls()

		b.node.edit(func(*v1.Node) { b.node.stalled = false })
		began := time.Now()
		b.mustPublish(newPod("a"), pv)
		b.mustPublish(newPod("a"), pv)
		staging, target := "plugins/kubernetes.io/csi/disks.example.com/"+hash("disk"), "pods/a/volumes/kubernetes.io~csi/disk"
		b.equal("files", b.files(), map[string]string{
			staging + "/globalmount/marker": "",
			staging + "/vol_data.json":      `{"driverName":"disks.example.com","volumeHandle":"disk"}` + "\n",
			target + "/mount/marker":        "",
			target + "/vol_data.json": `{"attachmentID":"csi-` + hash("diskdisks.example.comnode") + `","driverName":"disks.example.com",` +
				`"nodeName":"node","specVolID":"disk","volumeHandle":"disk","volumeLifecycleMode":"Persistent"}` + "\n",
		})
		b.mustPublish(newPod("b"), pv)
		b.wantCalls(stage, publish, publish)
		b.equal("publish context", b.driver.lastPublish().PublishContext, map[string]string{"device": "sda"})

		b.mustUnpublish("a")
		b.wantCalls(unpublish)
		b.wantInUse("disk")
		b.mustUnpublish("b")
		b.wantCalls(unpublish, unstage)
		b.wantInUse()
		b.wantNoFiles()
		b.equal("time spent waiting for ticks", time.Since(began), time.Duration(0))
	})
}

func TestOnlyWhatMayHaveWorkedIsUndone(t *testing.T) {
	type row struct {
		call step
		code codes.Code
		want []step
	}
	forEach(t, map[string]row{
		"stage refused":   {stage, codes.Internal, nil},
		"stage in doubt":  {stage, codes.Unavailable, []step{unstage}},
		"publish refused": {publish, codes.Internal, []step{unstage}},
		"publish aborted": {publish, codes.Aborted, []step{unpublish, unstage}},
	}, func(b *bed, c row) {
		b.driver.answer(c.call, c.code)
		b.start()
		b.wantError(b.tryPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce)), string(c.call)+" of CSI driver "+driverName)
		b.driver.takeCalls()
		b.mustUnpublish("a")
		b.wantCalls(c.want...)
		b.wantInUse()
		b.wantNoFiles()
	})
}

func TestAPodIsWokenOnceItsVolumeWorks(t *testing.T) {
	onBed(t, func(b *bed) {
		woken := make(chan types.UID, 2)
		b.options.Wake = func(pod types.UID) { woken <- pod }
		b.startAlone()
		b.wantError(b.tryPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce)), "not found in the list of registered CSI drivers")
		b.equal("wakes before", len(woken), 0)
		b.register(b.driver)
		b.equal("woken", <-woken, types.UID("a"))
	})
}

func TestAHungCallHoldsUpOnlyItsVolume(t *testing.T) {
	onBed(t, func(b *bed) {
		b.driver.answer(stage, codes.DeadlineExceeded)
		b.start()
		hung := b.newPV("hung", v1.ReadWriteOnce)
		b.wantError(b.tryPublish(newPod("a"), hung), "NodeStageVolume of CSI driver disks.example.com has not answered yet")
		b.driver.answer(stage, codes.OK)
		b.mustPublish(newPod("b"), b.newPV("other", v1.ReadWriteOnce))
		pass(callTimeout)
		b.mustPublish(newPod("a"), hung)
	})
}

// The kubelet's #86360.
func TestAFailedUnstageKeepsTheVolumeAndIsFollowedByAStage(t *testing.T) {
	onBed(t, func(b *bed) {
		b.driver.answer(unstage, codes.DeadlineExceeded)
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		b.mustPublish(newPod("a"), pv)
		b.mustUnpublish("a")
		pass(callTimeout)
		b.wantInUse("disk")
		b.wantEvent("FailedUnmountDevice")
		b.mustPublish(newPod("b"), pv)
		b.wantCalls(stage, publish, unpublish, unstage, stage, publish)
	})
}

// The kubelet's #121271.
func TestAFailedRepublishLeavesThePodItsVolume(t *testing.T) {
	onBed(t, func(b *bed) {
		b.spec.RequiresRepublish = new(true)
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		b.mustPublish(newPod("a"), pv)
		before := b.files()
		b.driver.answer(publish, codes.Internal)
		pass(time.Minute)
		b.wantCalls(stage, publish, publish)
		b.wantEvent(`FailedMount: The pod keeps volume "disk"`)
		b.equal("files", b.files(), before)
		b.mustPublish(newPod("a"), pv)
		b.driver.answer(publish, codes.OK)
		pass(aWhile)
		b.wantCalls(publish)

		b.Refresh("a")
		pass(time.Second)
		b.wantCalls(publish)
	})
}

// The kubelet's #133399.
func TestNothingIsDeletedInsideAVolume(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		dir := filepath.Join(b.mustPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce)).Path, "empty")
		b.must(os.Mkdir(dir, 0o700))
		b.mustUnpublish("a")
		b.equal("the directory is there", isDir(dir), true)
	})
}

func TestNoPodGetsAnEmptyDirectory(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		b.must(os.Remove(filepath.Join(b.mustPublish(newPod("a"), pv).Path, marker)))
		b.mustPublish(newPod("a"), pv)
		b.wantCalls(stage, publish, stage, publish)

		b.must(os.Remove(filepath.Join(b.driver.lastStage().StagingTargetPath, marker)))
		_ = b.tryPublish(newPod("b"), pv)
		pass(aWhile)
		b.wantCalls(stage, publish)

		b.driver.edit(func() { b.driver.pretends = true })
		b.wantError(b.tryPublish(newPod("c"), pv), "is an empty directory")
	})
}

func TestReadWriteOncePodsTakeTurns(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOncePod)
		b.mustPublish(newPod("a"), pv)
		b.driver.answer(unpublish, codes.Unavailable)
		b.wantError(b.UnpublishPod(b.Context(), "a"), "NodeUnpublishVolume")
		b.wantError(b.tryPublish(newPod("b"), pv), "already in use by another pod")
		b.driver.answer(unpublish, codes.OK)
		b.driver.takeCalls()
		pass(aWhile)
		b.wantCalls(unpublish, publish)
	})
}

func TestAVolumeThatIsAttachedAnewIsStagedAsItsNewDevice(t *testing.T) {
	onBed(t, func(b *bed) {
		b.driver.answer(stage, codes.NotFound)
		b.start()
		b.wantError(b.tryPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce)), "NotFound")
		b.node.edit(func(*v1.Node) { b.node.device = "sdb" })
		pass(aWhile)
		b.equal("device", b.driver.lastStage().PublishContext["device"], "sdb")
	})
}

func TestAWaitForAnAttachmentHoldsUpNoPodThatLeaves(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		b.mustPublish(newPod("a"), pv)
		b.node.edit(func(*v1.Node) { b.node.stalled = true })
		b.wantError(b.tryPublish(newPod("b"), pv), "has not been attached")
		b.driver.answer(unpublish, codes.Internal)
		b.wantError(b.UnpublishPod(b.Context(), "a"), "NodeUnpublishVolume")
		b.driver.answer(unpublish, codes.OK)
		pass(aWhile)
		b.mustUnpublish("a")
	})
}

func TestIdleVolumesMakeNoCalls(t *testing.T) {
	onBed(t, func(b *bed) {
		b.driver.offer(csiapi.NodeServiceCapability_RPC_EXPAND_VOLUME)
		b.start()
		for i := range 100 {
			b.mustPublish(newPod(fmt.Sprint("pod", i)), b.newPV(fmt.Sprint("disk", i), v1.ReadWriteOnce))
		}
		b.wantCalls(slices.Repeat([]step{stage, publish}, 100)...)
		pass(10 * time.Minute)
		b.wantCalls()
	})
}

func TestAwaitUnstagedWaitsOnlyForVolumesWithoutPods(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		b.mustPublish(newPod("a"), b.newPV("left", v1.ReadWriteOnce))
		b.mustPublish(newPod("b"), b.newPV("used", v1.ReadWriteOnce))
		b.must(b.AwaitUnstaged(b.Context()))

		b.driver.answer(unstage, codes.Internal)
		b.mustUnpublish("a")
		ctx, cancel := context.WithTimeout(b.Context(), aWhile)
		defer cancel()
		b.wantError(b.AwaitUnstaged(ctx), "^left has not been unstaged")

		b.driver.answer(unstage, codes.OK)
		b.must(b.AwaitUnstaged(b.Context()))
		b.wantInUse("used")
	})
}

func TestAwaitUnstagedDoesNotWaitForADriverThatIsAway(t *testing.T) {
	onBed(t, func(b *bed) {
		b.startAlone()
		deregister := b.register(b.driver)
		b.mustPublish(newPod("a"), b.newPV("left", v1.ReadWriteOnce))
		b.driver.answer(unstage, codes.Internal)
		b.mustUnpublish("a")
		deregister()
		ctx, cancel := context.WithTimeout(b.Context(), aWhile)
		defer cancel()
		b.must(b.AwaitUnstaged(ctx))
	})
}
