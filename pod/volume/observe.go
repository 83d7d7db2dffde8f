package volume

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
)

// The kubelet's names for the plugins that have no directories.
const (
	hostPathPlugin = "kubernetes.io/host-path"
	imagePlugin    = "kubernetes.io/image"
)

// tally is what [Manager.CountVolumes] needs of a volume. It is read without the
// volume's lock, which a mount that hangs would hold.
type tally struct {
	plugin  string
	isSetUp bool
}

// CountVolumes returns how many volumes pods want, and how many of those are set up, by the
// plugin's name. It leaves out those of [Options.CSI], and claims that are not yet resolved.
func (m *Manager) CountVolumes() (wanted, setUp map[string]int) {
	wanted, setUp = map[string]int{}, map[string]int{}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.pods {
		for _, v := range p.volumes {
			t := v.tally.Load()
			if t == nil {
				continue
			}
			wanted[t.plugin]++
			if t.isSetUp {
				setUp[t.plugin]++
			}
		}
	}
	return wanted, setUp
}

func operation(name, volume, plugin string) nodekit.Operation {
	return nodekit.Operation{Kind: nodekit.OperationVolume, Name: name, Subject: volume, Provider: plugin}
}

// setUpObserved is [Manager.setUp], shown to the observer and counted. A CSI volume is
// set up by [Options.CSI], which shows and counts that itself.
func (m *Manager) setUpObserved(ctx context.Context, p *podVolumes, v *volume, spec Spec) (source Source, dirName string, err error) {
	setUp := func(ctx context.Context) error {
		source, dirName, err = m.setUp(ctx, p.dir, spec)
		return err
	}
	if m.isCSI(spec) {
		err = observe.Nested(ctx, operation("AwaitSetUp", spec.Volume.Name, ""), setUp)
		return source, dirName, err
	}
	plugin := m.pluginName(spec)
	v.tally.Store(&tally{plugin: plugin})
	err = observe.Nested(ctx, operation("SetUp", spec.Volume.Name, plugin), setUp)
	if _, keepsOldFiles := errors.AsType[staleError](err); err == nil || keepsOldFiles {
		v.tally.Store(&tally{plugin: plugin, isSetUp: true})
	}
	return source, dirName, err
}

// pluginName is the kubelet's name for the kind of a volume that is not a CSI one.
func (m *Manager) pluginName(spec Spec) string {
	if name, ok := m.pluginFor(spec); ok {
		return name
	}
	switch source, bound := spec.Volume, spec.PersistentVolume; {
	case spec.isLocal():
		return localPlugin
	case spec.nfs() != nil:
		return nfsPlugin
	case bound != nil, source.HostPath != nil:
		return hostPathPlugin
	case source.Image != nil:
		return imagePlugin
	case source.EmptyDir != nil:
		return emptyDirPlugin
	default:
		p, _ := projectionOf(source)
		return p.plugin
	}
}

// tearDownEach tears down all of a plugin's volumes in a directory, even if some fail.
func tearDownEach(ctx context.Context, plugin, dir string, tearDown func(ctx context.Context, path string) error) error {
	return eachDescendant(dir, 1, func(path string) error {
		op := operation("TearDown", filepath.Base(path), plugin)
		return observe.Nested(ctx, op, func(ctx context.Context) error { return tearDown(ctx, path) })
	})
}
