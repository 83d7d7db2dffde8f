package csi

import (
	"cmp"
	"context"
	"slices"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
)

const getStorageHealth step = "NodeGetStorageHealth"

var storageStatuses = map[csiapi.StorageHealthErrorType]storagev1.StorageHealthStatusType{
	csiapi.StorageHealthErrorType_STORAGE_DEGRADED:    storagev1.StorageDegraded,
	csiapi.StorageHealthErrorType_STORAGE_UNREACHABLE: storagev1.StorageUnreachable,
}

// claimModes undoes [session.accessMode].
var claimModes = map[csiapi.VolumeCapability_AccessMode_Mode]v1.PersistentVolumeAccessMode{
	csiapi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER:        v1.ReadWriteOnce,
	csiapi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:  v1.ReadWriteOnce,
	csiapi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER: v1.ReadWriteOncePod,
	csiapi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY:    v1.ReadOnlyMany,
	csiapi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:   v1.ReadWriteMany,
}

// storageChecks are the checks of one driver's backends. The manager's lock guards them.
type storageChecks struct {
	stop func()
	// last is the driver's last answer, without times, or nil. It is replaced, never changed.
	last *storagev1.StorageHealth
}

func (d session) reportsStorageHealth() bool {
	return d.has(csiapi.NodeServiceCapability_RPC_GET_STORAGE_HEALTH)
}

// planStorageChecks has a driver's backends checked for as long as it is on the node and can
// tell. The caller holds the lock.
func (m *Manager) planStorageChecks(name string, d *driver) {
	if !m.opts.VolumeHealth {
		return
	}
	switch needed := d.info != nil && m.sessionWith(name).reportsStorageHealth(); {
	case needed && d.storage == nil:
		checks := &storageChecks{}
		checks.stop = m.startChecks(func(ctx context.Context) { m.followStorageHealth(ctx, name, checks) })
		d.storage = checks
	case !needed && d.storage != nil:
		d.storage.stop()
		d.storage = nil
	}
}

func (m *Manager) followStorageHealth(ctx context.Context, name string, checks *storageChecks) {
	for {
		// A check that fails says nothing of the backends, so the last answer stands.
		if err := m.checkStorageHealth(ctx, name, checks); err != nil && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).V(1).Info("Can't check the health of a driver's storage", "driver", name, "err", err)
		}
		if background.Sleep(ctx, time.Until(m.nextRefresh(time.Now()))) != nil {
			return
		}
	}
}

func (m *Manager) checkStorageHealth(ctx context.Context, name string, checks *storageChecks) error {
	var driver session
	m.change(func() { driver = m.sessionWith(name) })
	if driver.absence != nil {
		return driver.absence
	}
	var response *csiapi.NodeGetStorageHealthResponse
	o := driver.call(ctx, getStorageHealth, nil, func(ctx context.Context) (err error) {
		response, err = driver.client.NodeGetStorageHealth(ctx, &csiapi.NodeGetStorageHealthRequest{})
		return err
	})
	if o.err != nil {
		return o.err
	}
	health := &storagev1.StorageHealth{Name: name, HealthConditions: storageConditionsOf(response)}
	m.change(func() {
		if !equality.Semantic.DeepEqual(checks.last, health) {
			checks.last = health
			background.Notify(m.csiNodeOutdated)
		}
	})
	return nil
}

// storageConditionsOf returns a driver's answer with the gravest first, in a form that the API accepts.
func storageConditionsOf(response *csiapi.NodeGetStorageHealthResponse) []storagev1.StorageHealthCondition {
	var conditions []storagev1.StorageHealthCondition
	for _, backend := range response.GetBackendHealth() {
		status, known := storageStatuses[backend.GetStatus()]
		if !known {
			continue
		}
		condition := storagev1.StorageHealthCondition{Status: status, VolumeMode: volumeModeOf(backend.GetVolumeCapability())}
		condition.Reason, condition.Message = fitToAPI(backend.GetReason(), backend.GetMessage())
		if mode := backend.GetVolumeCapability().GetAccessMode().GetMode(); mode != csiapi.VolumeCapability_AccessMode_UNKNOWN {
			claimMode, isUsed := claimModes[mode]
			if !isUsed {
				continue // No claim is affected, and a condition without a mode would say that all are.
			}
			condition.AccessMode = &claimMode
		}
		conditions = append(conditions, condition)
	}
	return firstDistinct(conditions, compareStorageConditions)
}

func volumeModeOf(capability *csiapi.VolumeCapability) *v1.PersistentVolumeMode {
	switch {
	case capability.GetBlock() != nil:
		return new(v1.PersistentVolumeBlock)
	case capability.GetMount() != nil:
		return new(v1.PersistentVolumeFilesystem)
	default:
		return nil
	}
}

var storageStatusesByGravity = []storagev1.StorageHealthStatusType{storagev1.StorageUnreachable, storagev1.StorageDegraded}

// compareStorageConditions ignores messages and times.
func compareStorageConditions(a, b storagev1.StorageHealthCondition) int {
	return cmp.Or(
		cmp.Compare(slices.Index(storageStatusesByGravity, a.Status), slices.Index(storageStatusesByGravity, b.Status)),
		cmp.Compare(a.Reason, b.Reason),
		cmp.Compare(ptr.Deref(a.AccessMode, ""), ptr.Deref(b.AccessMode, "")),
		cmp.Compare(ptr.Deref(a.VolumeMode, ""), ptr.Deref(b.VolumeMode, "")),
	)
}

// writeStorageHealth makes no request unless the stored status is out of date.
func (m *Manager) writeStorageHealth(ctx context.Context, stored *storagev1.CSINode) error {
	health := m.wantedStorageHealth(stored)
	if equality.Semantic.DeepEqual(health, stored.Status.StorageHealth) {
		return nil
	}
	wanted := stored.DeepCopy()
	wanted.Status.StorageHealth = health
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	_, err := m.storage.CSINodes().UpdateStatus(ctx, wanted, metav1.UpdateOptions{})
	return err
}

// wantedStorageHealth lists the CSINode's drivers that have an adverse condition. After a
// restart, each stays as it was until it answers.
func (m *Manager) wantedStorageHealth(stored *storagev1.CSINode) (wanted []storagev1.StorageHealth) {
	if !m.opts.VolumeHealth {
		return nil
	}
	before := map[string][]storagev1.StorageHealthCondition{}
	for _, health := range stored.Status.StorageHealth {
		before[health.Name] = health.HealthConditions
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, entry := range stored.Spec.Drivers {
		if conditions := m.storageConditions(entry.Name, before[entry.Name]); len(conditions) > 0 {
			wanted = append(wanted, storagev1.StorageHealth{Name: entry.Name, HealthConditions: conditions})
		}
	}
	m.showsStorageHealth = len(wanted) > 0
	return wanted
}

// storageConditions returns what is known of a driver's backends. The caller holds the lock.
func (m *Manager) storageConditions(name string, before []storagev1.StorageHealthCondition) []storagev1.StorageHealthCondition {
	if driver := m.sessionWith(name); driver.absence == nil && !driver.reportsStorageHealth() {
		return nil
	}
	d := m.drivers[name]
	if d == nil || d.storage == nil || d.storage.last == nil {
		return before
	}
	conditions := slices.Clone(d.storage.last.HealthConditions)
	for i, condition := range conditions {
		conditions[i].LastTransitionTime = metav1.Now().Rfc3339Copy()
		for _, old := range before {
			if compareStorageConditions(old, condition) == 0 {
				conditions[i].LastTransitionTime = old.LastTransitionTime
			}
		}
	}
	return conditions
}
