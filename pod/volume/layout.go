package volume

import (
	"path/filepath"
	"slices"
	"strings"
)

// The kubelet's names for the plugins that are built in and have directories.
const (
	emptyDirPlugin    = "kubernetes.io/empty-dir"
	configMapPlugin   = "kubernetes.io/configmap"
	secretPlugin      = "kubernetes.io/secret"
	downwardAPIPlugin = "kubernetes.io/downward-api"
	projectedPlugin   = "kubernetes.io/projected"
	localPlugin       = "kubernetes.io/local-volume"
	nfsPlugin         = "kubernetes.io/nfs"
	csiPluginName     = "kubernetes.io/csi"
)

// memoryPlugins may mount a tmpfs or hugetlbfs on their volumes' directories.
var memoryPlugins = []string{emptyDirPlugin, secretPlugin, downwardAPIPlugin, projectedPlugin}

func (m *Manager) isBuiltIn(plugin string) bool {
	switch plugin {
	case configMapPlugin, localPlugin:
		return true
	case nfsPlugin:
		return m.opts.Plugins[plugin] == nil
	case csiPluginName:
		return m.opts.CSI != nil
	default:
		return slices.Contains(memoryPlugins, plugin)
	}
}

// podDir is the path of a pod's directory.
type podDir string

func (d podDir) join(elements ...string) string {
	return filepath.Join(string(d), filepath.Join(elements...))
}

// volumes holds a plugin's volumes.
func (d podDir) volumes(plugin string) string { return d.join("volumes", escape(plugin)) }

// devices holds the links to a plugin's raw block volumes.
func (d podDir) devices(plugin string) string { return d.join("volumeDevices", escape(plugin)) }

func (d podDir) volume(plugin string, spec Spec) string {
	return filepath.Join(d.volumes(plugin), spec.dirName())
}

func (d podDir) subPaths() string { return d.join("volume-subpaths") }

// readyMarker is the file whose presence says that an emptyDir is set up.
func (d podDir) readyMarker(name string) string {
	return d.join("plugins", escape(emptyDirPlugin), name, "ready")
}

func escape(plugin string) string { return strings.ReplaceAll(plugin, "/", "~") }

func unescape(dir string) string { return strings.ReplaceAll(dir, "~", "/") }
