package csi

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"
)

type backendHealth = csiapi.NodeGetStorageHealthResponse_StorageBackendHealth

func slowBackend(reason, message string) *backendHealth {
	return &backendHealth{Status: csiapi.StorageHealthErrorType_STORAGE_DEGRADED, Reason: reason, Message: message}
}

func slowStorage(reason, message string, since time.Time) storagev1.StorageHealthCondition {
	return storagev1.StorageHealthCondition{Status: storagev1.StorageDegraded, Reason: reason, Message: message, LastTransitionTime: metav1.NewTime(since)}
}

func (d *fakeDriver) setBackends(backends ...*backendHealth) {
	d.edit(func() { d.backends = backends })
}

// startWithSlowStorage returns the condition that the CSINode should then show, and a
// function that takes the driver away.
func (b *bed) startWithSlowStorage() (_ storagev1.StorageHealthCondition, deregister func()) {
	b.options.VolumeHealth = true
	b.driver.offer(csiapi.NodeServiceCapability_RPC_GET_STORAGE_HEALTH)
	b.driver.setBackends(slowBackend("Paths", "1 of 4"))
	b.startAlone()
	return slowStorage("Paths", "1 of 4", time.Now()), b.register(b.driver)
}

func (b *bed) wantStorageHealth(conditions ...storagev1.StorageHealthCondition) {
	b.Helper()
	var want []storagev1.StorageHealth
	if len(conditions) > 0 {
		want = []storagev1.StorageHealth{{Name: driverName, HealthConditions: conditions}}
	}
	stored, err := b.client.StorageV1().CSINodes().Get(b.Context(), nodeName, metav1.GetOptions{})
	b.must(err)
	b.equal("storageHealth", stored.Status.StorageHealth, want)
}

func (b *bed) statusWrites() (count int) {
	for _, action := range b.client.Actions() {
		if action.Matches("update", "csinodes") && action.GetSubresource() == "status" {
			count++
		}
	}
	return count
}

func TestStorageFallsIllAndRecovers(t *testing.T) {
	onBed(t, func(b *bed) {
		paths, _ := b.startWithSlowStorage()
		b.wantStorageHealth(paths)
		pass(time.Hour)
		b.equal("writes", b.statusWrites(), 1)

		b.driver.setBackends(slowBackend("Paths", "2 of 4"), slowBackend("Latency", ""))
		pass(time.Minute)
		paths.Message = "2 of 4"
		b.wantStorageHealth(slowStorage("Latency", "", time.Now()), paths)

		b.driver.setBackends()
		pass(time.Minute)
		b.wantStorageHealth()
	})
}

func TestStorageHealthNotInUseCostsNothing(t *testing.T) {
	forEach(t, map[string]bool{"option off": false, "no capability": true}, func(b *bed, option bool) {
		if b.options.VolumeHealth = option; !option {
			b.driver.offer(csiapi.NodeServiceCapability_RPC_GET_STORAGE_HEALTH)
		}
		b.driver.setBackends(slowBackend("Paths", ""))
		b.start()
		pass(time.Hour)
		b.wantCalls()
		b.equal("writes", b.statusWrites(), 0)
	})
}

func TestFailedStorageCheckChangesNothing(t *testing.T) {
	forEach(t, map[string]codes.Code{"error": codes.Internal, "hang": codes.DeadlineExceeded}, func(b *bed, code codes.Code) {
		paths, _ := b.startWithSlowStorage()
		b.driver.answer(getStorageHealth, code)
		pass(10 * time.Minute)
		b.wantStorageHealth(paths)
		b.mustPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
	})
}

func TestStorageHealthGoesWithItsDriver(t *testing.T) {
	onBed(t, func(b *bed) {
		_, deregister := b.startWithSlowStorage()
		deregister()
		pass(departureDelay)
		b.wantStorageHealth()
		b.equal("checks", b.Manager.drivers[driverName].storage == nil, true)
	})
}

func TestStorageHealthAfterARestart(t *testing.T) {
	type row struct{ option, capability bool }
	forEach(t, map[string]row{"kept": {true, true}, "option off": {false, true}, "no capability": {true, false}}, func(b *bed, c row) {
		paths, deregister := b.startWithSlowStorage()
		b.stop()
		deregister()
		pass(time.Hour)

		b.options.VolumeHealth = c.option
		if !c.capability {
			b.driver.edit(func() { b.driver.capabilities = nil })
		}
		b.startAlone()
		if c.option {
			b.wantStorageHealth(paths)
		}
		b.register(b.driver)
		if c.option && c.capability {
			b.wantStorageHealth(paths)
			b.equal("writes", b.statusWrites(), 1)
		} else {
			b.wantStorageHealth()
		}
	})
}

func TestRefusedStorageHealthHoldsUpNothing(t *testing.T) {
	onBed(t, func(b *bed) {
		var upgraded atomic.Bool
		b.client.PrependReactor("update", "csinodes", func(action clienttesting.Action) (bool, runtime.Object, error) {
			refused := action.GetSubresource() == "status" && !upgraded.Load()
			return refused, nil, apierrors.NewNotFound(action.GetResource().GroupResource(), nodeName)
		})
		b.startWithSlowStorage()
		b.must(b.Ready())
		pass(time.Hour)
		if writes := b.statusWrites(); writes > 30 {
			b.Errorf("%d attempts in an hour", writes)
		}

		upgraded.Store(true)
		pass(csiNodeRecheck)
		stored, err := b.client.StorageV1().CSINodes().Get(b.Context(), nodeName, metav1.GetOptions{})
		b.must(err)
		b.equal("reports", len(stored.Status.StorageHealth), 1)
	})
}

func TestStorageConditionsFitTheAPI(t *testing.T) {
	affecting := func(mode csiapi.VolumeCapability_AccessMode_Mode) *backendHealth {
		backend := slowBackend("Slow", "")
		backend.VolumeCapability = &csiapi.VolumeCapability{
			AccessMode: &csiapi.VolumeCapability_AccessMode{Mode: mode},
			AccessType: &csiapi.VolumeCapability_Block{Block: &csiapi.VolumeCapability_BlockVolume{}},
		}
		return backend
	}
	blocks := func(mode *v1.PersistentVolumeAccessMode) storagev1.StorageHealthCondition {
		return storagev1.StorageHealthCondition{Status: storagev1.StorageDegraded, Reason: "Slow", AccessMode: mode, VolumeMode: new(v1.PersistentVolumeBlock)}
	}
	backends := []*backendHealth{
		affecting(csiapi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER),
		affecting(csiapi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER),
		affecting(csiapi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER),
		affecting(csiapi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER),
		{Status: 99, Reason: "New"},
	}
	want := []storagev1.StorageHealthCondition{
		{Status: storagev1.StorageUnreachable, Reason: "Unspecified", Message: "no route: to the array"},
		blocks(new(v1.ReadWriteMany)), blocks(new(v1.ReadWriteOnce)),
	}
	for i := range 20 {
		backends = append(backends, slowBackend(fmt.Sprint("Zone", 10+i), ""))
		want = append(want, slowStorage(fmt.Sprint("Zone", 10+i), "", time.Time{}))
	}
	backends = append(backends, &backendHealth{Status: csiapi.StorageHealthErrorType_STORAGE_UNREACHABLE, Reason: "no route", Message: "to the array"})
	if diff := cmp.Diff(want[:16], storageConditionsOf(&csiapi.NodeGetStorageHealthResponse{BackendHealth: backends})); diff != "" {
		t.Errorf("conditions (-want +got):\n%s", diff)
	}
}
