package volume

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
)

// CSI provides the volumes of CSI drivers, and lays out their directories. The Manager of
// package csi is one, and has the contract of each method.
type CSI interface {
	Provides(volume *v1.Volume, bound *v1.PersistentVolume) bool
	Publish(ctx context.Context, pod *v1.Pod, volume *v1.Volume, bound *v1.PersistentVolume) (nodekit.PublishedVolume, error)
	Refresh(pod types.UID)
	Measure(ctx context.Context, pod types.UID, name string) (*statsapi.FsStats, error)
	UnpublishPod(ctx context.Context, pod types.UID) error
}

// isCSI reports whether a volume goes to [Options.CSI]. A plugin may take it first.
func (m *Manager) isCSI(spec Spec) bool {
	if _, taken := m.pluginFor(spec); taken || m.opts.CSI == nil {
		return false
	}
	return m.opts.CSI.Provides(spec.Volume, spec.PersistentVolume)
}

func (m *Manager) setUpCSI(ctx context.Context, spec Spec) (_ Source, dirName string, _ error) {
	published, err := m.opts.CSI.Publish(ctx, spec.Pod, spec.Volume, spec.PersistentVolume)
	return Source{Path: published.Path, ReadOnly: published.ReadOnly, SELinuxRelabel: published.SELinuxRelabel, External: true}, published.Name, err
}
