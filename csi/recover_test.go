package csi

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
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
		b.client.PrependReactor("get", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			return true, nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "disk", errors.New("no relationship"))
		})
		b.start()
		pass(aWhile)
		b.wantCalls()
		b.wantInUse("disk")
	})
}

func TestADamagedRecordLetsNoSecondPodOntoAnExclusiveVolume(t *testing.T) {
	onBed(t, func(b *bed) {
		pv := b.newPV("disk", v1.ReadWriteOncePod)
		b.crashUnder(newPod("a"), pv)
		b.damage("", "pods")
		b.options.Synced = make(chan struct{})
		b.start()
		b.wantError(b.tryPublish(newPod("b"), pv), "already in use by another pod")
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
