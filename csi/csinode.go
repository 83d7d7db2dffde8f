package csi

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/csi-translation-lib/plugins"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/backoff"
)

// csiNodeRecheck bounds how long another's edit of the CSINode lasts. A node may not watch it.
const csiNodeRecheck = 5 * time.Minute

var apiRetries = backoff.Policy{Initial: 100 * time.Millisecond, Max: 10 * time.Second}

// statusRetries end at a long delay, because an older API server refuses the status for good.
var statusRetries = backoff.Policy{Initial: time.Second, Max: csiNodeRecheck}

// migratedPlugins tells the controller to attach these in-tree kinds through their drivers.
var migratedPlugins = []string{
	plugins.AWSEBSInTreePluginName, plugins.AzureDiskInTreePluginName, plugins.AzureFileInTreePluginName, plugins.CinderInTreePluginName,
	plugins.GCEPDInTreePluginName, plugins.PortworxVolumePluginName, plugins.VSphereInTreePluginName,
}

// Ready returns an error until the CSINode exists. The scheduler counts no volumes on a node
// without one, so a new Node should not turn Ready before. It does not block.
func (m *Manager) Ready() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.hasCSINode {
		return errors.New("CSINode is not yet initialized")
	}
	return nil
}

// keepCSINode keeps the CSINode true until ctx ends.
func (m *Manager) keepCSINode(ctx context.Context) {
	retries := apiRetries.Retrier()
	timeout := apicall.Timeout{Least: 10 * time.Second}
	var logged string
	var statusDelay time.Duration
	for {
		node, err := m.storedNode(ctx)
		if err != nil {
			return
		}
		var stored *storagev1.CSINode
		err = timeout.Do(ctx, func(ctx context.Context) (err error) {
			stored, err = m.writeCSINode(ctx, node)
			return err
		})
		if err == nil {
			retries.Reset()
			logged = ""
			m.change(func() { m.hasCSINode = true })
			m.node.Wake()
			statusDelay = m.tryStatus(ctx, stored, statusDelay)
			sleep(ctx, m.csiNodeOutdated, time.Now().Add(backoff.Jitter(cmp.Or(statusDelay, csiNodeRecheck))))
			continue
		}
		// The API server may not know of a new Node's rights at the first attempt.
		if !retries.Fresh() && err.Error() != logged && ctx.Err() == nil {
			logged = err.Error()
			logr.FromContextOrDiscard(ctx).Error(err, "Can't write the CSINode; still trying")
		}
		if retries.Wait(ctx) != nil {
			return
		}
	}
}

// tryStatus writes the CSINode's status, which nothing else waits for. It returns the delay
// before another attempt, or zero if none is needed.
func (m *Manager) tryStatus(ctx context.Context, stored *storagev1.CSINode, lastDelay time.Duration) time.Duration {
	err := m.writeStorageHealth(ctx, stored)
	if err == nil {
		return 0
	}
	if lastDelay == 0 && ctx.Err() == nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Can't write the CSINode's status.storageHealth; still trying")
	}
	return statusRetries.Next(lastDelay)
}

// storedNode waits until the API server has the Node, and returns its copy.
func (m *Manager) storedNode(ctx context.Context) (stored *v1.Node, err error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	err = m.node.Await(ctx, func(node *v1.Node) bool {
		stored = node
		return true
	})
	return stored, err
}

// writeCSINode writes all but the status, and returns what the API server then has.
func (m *Manager) writeCSINode(ctx context.Context, node *v1.Node) (*storagev1.CSINode, error) {
	client := m.storage.CSINodes()
	stored, err := client.Get(ctx, m.nodeName, metav1.GetOptions{})
	switch {
	case apicall.IsAbsent(err):
		return m.createCSINode(ctx, node)
	case err != nil:
		return nil, err
	case !slices.ContainsFunc(stored.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.UID == node.UID }):
		// It is an earlier Node's, so the garbage collector may take it at any moment.
		if err := client.Delete(ctx, m.nodeName, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &stored.UID}}); err != nil {
			return nil, err
		}
		return m.createCSINode(ctx, node)
	}

	wanted := m.wantedCSINode(stored)
	if equality.Semantic.DeepEqual(stored, wanted) {
		return stored, nil
	}
	if updated, err := client.Update(ctx, wanted, metav1.UpdateOptions{}); !apierrors.IsInvalid(err) {
		return updated, err
	}
	// Of an entry, at most the limit can be changed. Otherwise it is removed and added again.
	stored.Spec.Drivers = keptEntries(stored, wanted)
	if stored, err = client.Update(ctx, stored, metav1.UpdateOptions{}); err != nil {
		return nil, err
	}
	wanted.ResourceVersion = stored.ResourceVersion
	return client.Update(ctx, wanted, metav1.UpdateOptions{})
}

// keptEntries returns the entries that stay as they are.
func keptEntries(stored, wanted *storagev1.CSINode) []storagev1.CSINodeDriver {
	return slices.DeleteFunc(slices.Clone(stored.Spec.Drivers), func(entry storagev1.CSINodeDriver) bool {
		return !slices.ContainsFunc(wanted.Spec.Drivers, func(other storagev1.CSINodeDriver) bool { return equality.Semantic.DeepEqual(entry, other) })
	})
}

func indexOfEntry(entries []storagev1.CSINodeDriver, name string) int {
	return slices.IndexFunc(entries, func(entry storagev1.CSINodeDriver) bool { return entry.Name == name })
}

func (m *Manager) createCSINode(ctx context.Context, node *v1.Node) (*storagev1.CSINode, error) {
	blank := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{
		Name:            m.nodeName,
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}},
	}}
	return m.storage.CSINodes().Create(ctx, m.wantedCSINode(blank), metav1.CreateOptions{})
}

// wantedCSINode returns a copy that has the node's drivers.
func (m *Manager) wantedCSINode(stored *storagev1.CSINode) *storagev1.CSINode {
	wanted := stored.DeepCopy()
	metav1.SetMetaDataAnnotation(&wanted.ObjectMeta, v1.MigratedPluginsAnnotationKey, strings.Join(migratedPlugins, ","))

	m.mu.Lock()
	defer m.mu.Unlock()
	entries := slices.DeleteFunc(wanted.Spec.Drivers, func(entry storagev1.CSINodeDriver) bool { return m.hasDeparted(entry.Name) })
	for _, name := range slices.Sorted(maps.Keys(m.drivers)) {
		info := m.drivers[name].info
		if info == nil {
			continue
		}
		entry := storagev1.CSINodeDriver{Name: name, NodeID: info.id, TopologyKeys: slices.Sorted(maps.Keys(info.topology))}
		if info.limit > 0 {
			entry.Allocatable = &storagev1.VolumeNodeResources{Count: new(info.limit)}
		}
		if i := indexOfEntry(entries, name); i >= 0 {
			entries[i] = entry
		} else {
			entries = append(entries, entry)
		}
	}
	wanted.Spec.Drivers = entries
	return wanted
}
