package csi

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"
)

// crashUnder publishes a volume for a pod, and stops the manager.
func (b *bed) crashUnder(pod *v1.Pod, pv *v1.PersistentVolume) {
	b.start()
	b.mustPublish(pod, pv)
	b.stop()
	b.driver.takeCalls()
}

// damage overwrites the records in the given directories of the root.
func (b *bed) damage(content string, dirs ...string) {
	for path := range b.files() {
		for _, dir := range dirs {
			if strings.HasPrefix(path, dir) && filepath.Base(path) == recordName {
				b.must(os.WriteFile(filepath.Join(b.options.RootDir, path), []byte(content), 0o600))
			}
		}
	}
}

// forbid has the API server refuse to show a resource, until relent is called.
func (b *bed) forbid(resource string) (relent func()) {
	var relented atomic.Bool
	b.client.PrependReactor("get", resource, func(action clienttesting.Action) (bool, runtime.Object, error) {
		return !relented.Load(), nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "disk", errors.New("no relationship"))
	})
	return func() { relented.Store(true) }
}

// The kubelet's #121937.
func TestAVolumeThatIsOnlyStagedStaysInUseUntilItIsUnstaged(t *testing.T) {
	onBed(t, func(b *bed) {
		b.driver.answer(unstage, codes.Internal)
		b.start()
		b.mustPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		b.mustUnpublish("a")
		b.stop()
		b.driver.takeCalls()

		synced := make(chan struct{})
		b.options.Synced = synced
		b.start()
		pass(aWhile)
		b.wantCalls()
		close(synced)
		pass(0)
		b.wantCalls(unstage)
		b.wantInUse("disk")
		b.driver.answer(unstage, codes.OK)
		pass(aWhile)
		b.wantInUse()
		b.wantNoFiles()
	})
}

func TestAfterAReboot(t *testing.T) {
	// The second is the kubelet's #105536.
	forEach(t, map[string]bool{"the pod is wanted": true, "it has gone": false}, func(b *bed, wanted bool) {
		pv := b.newPV("disk", v1.ReadWriteOnce)
		b.crashUnder(newPod("a"), pv)
		b.must(os.Remove(filepath.Join(b.driver.lastStage().StagingTargetPath, marker)))
		b.must(os.Remove(filepath.Join(b.driver.lastPublish().TargetPath, marker)))
		b.startAlone()
		if wanted {
			b.wantError(b.tryPublish(newPod("a"), pv), "NodePublishVolume can't be called")
			b.register(b.driver)
			b.wantCalls(stage, publish)
			return
		}
		b.wantError(b.UnpublishPod(b.Context(), "a"), "NodeUnpublishVolume can't be called")
		b.wantInUse("disk")
		b.register(b.driver)
		b.wantCalls(unpublish, unstage)
		b.wantInUse()
		b.wantNoFiles()
	})
}

// The kubelet's #101791 and #108217.
func TestDamagedRecords(t *testing.T) {
	type row struct {
		content   string
		dirs      []string
		withoutPV bool
	}
	forEach(t, map[string]row{
		"the pod's":          {"", []string{"pods"}, false},
		"the staging path's": {"{", []string{"plugins"}, false},
		"both":               {"{}", []string{"pods", "plugins"}, false},
		"both, and no PV":    {"\x00", []string{"pods", "plugins"}, true},
		"a driver as a path": {`{"driverName":"../x","volumeHandle":"disk"}`, []string{"pods", "plugins"}, false},
	}, func(b *bed, c row) {
		b.crashUnder(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		b.damage(c.content, c.dirs...)
		if c.withoutPV {
			b.must(b.client.CoreV1().PersistentVolumes().Delete(b.Context(), "disk", metav1.DeleteOptions{}))
		}
		b.start()
		pass(aWhile)
		b.wantCalls()
		b.wantInUse("disk")
		b.mustUnpublish("a")
		b.wantCalls(unpublish, unstage)
		b.wantInUse()
		b.wantNoFiles()
	})
}

func TestAnAttachedVolumeIsKeptWhileADamagedRecordMayBeIts(t *testing.T) {
	onBed(t, func(b *bed) {
		b.crashUnder(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		b.damage("", "pods")
		b.forbid("*")
		b.start()
		pass(aWhile)
		b.wantCalls()
		b.wantInUse("disk")
	})
}

func TestAStagedVolumeIsKeptWhileADamagedRecordMayBeIts(t *testing.T) {
	forEach(t, map[string]bool{"alone": false, "after a second pod": true}, func(b *bed, shared bool) {
		b.spec.AttachRequired = new(false)
		pv := b.newPV("disk", v1.ReadWriteMany)
		b.crashUnder(newPod("a"), pv)
		b.damage("", "pods")
		relent := b.forbid("persistentvolumes")
		b.start()
		if shared {
			b.mustPublish(newPod("b"), pv)
			b.mustUnpublish("b")
			b.wantCalls(stage, publish, unpublish)
		}
		pass(aWhile)
		b.wantCalls()

		relent()
		b.mustUnpublish("a")
		b.wantCalls(unpublish, unstage)
		b.wantNoFiles()
	})
}

func TestAStagedVolumeGoesOnceTheDamagedRecordsMountHas(t *testing.T) {
	onBed(t, func(b *bed) {
		b.spec.AttachRequired = new(false)
		b.crashUnder(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		b.damage("", "pods")
		b.forbid("persistentvolumes")
		b.start()
		pass(aWhile)
		b.must(os.Remove(filepath.Join(b.driver.lastPublish().TargetPath, marker)))
		b.mustUnpublish("a")
		b.wantCalls(unstage)
		b.wantNoFiles()
	})
}

func TestADamagedRecordHoldsUpNoVolumeOfAnotherName(t *testing.T) {
	onBed(t, func(b *bed) {
		b.spec.AttachRequired = new(false)
		b.crashUnder(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		b.crashUnder(newPod("b"), b.newPV("other", v1.ReadWriteOnce))
		b.damage("", "pods/a")
		b.forbid("persistentvolumes")
		b.start()
		pass(aWhile)
		b.mustUnpublish("b")
		b.wantCalls(unpublish, unstage)
	})
}

func TestADamagedRecordLetsNoSecondPodOntoAnExclusiveVolume(t *testing.T) {
	forEach(t, map[string]bool{"its volume is found": true, "it is not": false}, func(b *bed, found bool) {
		b.spec.AttachRequired = new(false)
		pv := b.newPV("disk", v1.ReadWriteOncePod)
		b.crashUnder(newPod("a"), pv)
		b.damage("", "pods")
		want := "already in use by another pod"
		if !found {
			b.forbid("persistentvolumes")
			want = "is damaged"
		}
		b.options.Synced = make(chan struct{})
		b.start()
		b.wantError(b.tryPublish(newPod("b"), pv), want)
		b.wantCalls()
	})
}

func TestADamagedRecordOfAnInlineVolumeIsFoundInThePod(t *testing.T) {
	onBed(t, func(b *bed) {
		b.spec.VolumeLifecycleModes = bothModes
		b.options.Pod = func(uid types.UID) *v1.Pod { return newInlinePod(string(uid)) }
		b.crashUnder(newInlinePod("a"), nil)
		b.damage("", "pods")
		b.start()
		b.mustUnpublish("a")
		b.wantCalls(unpublish)
		b.wantNoFiles()
	})
}

func TestOnlyCSIVolumesThatAreKnownToBeGoneLeaveTheList(t *testing.T) {
	onBed(t, func(b *bed) {
		b.node.edit(func(node *v1.Node) {
			node.Status.VolumesInUse = []v1.UniqueVolumeName{"kubernetes.io/csi/disks.example.com^gone", "kubernetes.io/iscsi/a^foreign"}
		})
		synced := make(chan struct{})
		b.options.Synced = synced
		b.start()
		b.wantInUse("gone", "foreign")
		close(synced)
		pass(0)
		b.wantInUse("foreign")
	})
}
