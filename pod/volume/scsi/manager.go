package scsi

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/pod/volume"
)

// Options configure a [Manager]. The zero value suits a node without an API server.
type Options struct {
	// RootDir is the agent's directory. The default is /var/lib/kubelet.
	RootDir string
	// Node has pods wait until the controller has attached their disks, which keeps a
	// ReadWriteOnce volume from two nodes. A node in a cluster needs it.
	Node Node
	// Secrets is needed for CHAP.
	Secrets corev1.SecretsGetter
	// Recorder is told of portals that fail, and of disks that can't be released. It may be nil.
	Recorder nodekit.EventRecorder
}

// Node is the writer of the Node object, which must apply [Manager.AmendNode] to all that it
// writes. The Heartbeat of package node/heartbeat is one, and has each method's contract.
type Node interface {
	Node() *v1.Node
	Wake()
	Await(ctx context.Context, condition func(*v1.Node) bool) error
}

// Manager holds a node's iSCSI and Fibre Channel disks. It is safe for concurrent use.
type Manager struct {
	opts       Options
	host       *host
	transports []transport
	releases   background.Group
	// working is held, by a disk's directory, while its devices or mounts are changed.
	working background.NameLocks

	// mu guards what follows, and the disks. The Node's writer calls AmendNode under its
	// own lock, so it is never called under this one.
	mu sync.Mutex
	// disks are by their directories. The map is nil until those of earlier agents have been found.
	disks map[string]*disk
}

// A transport is one way of reaching disks.
type transport interface {
	// pluginName is the kubelet's name for it.
	pluginName() string
	provides(volume.Spec) bool
	// parse checks a volume that it provides.
	parse(volume.Spec) (*request, error)
	// listDisks returns the disks' directories below the plugin's, or below its volumeDevices.
	listDisks(parent string) ([]string, error)
	// identifies reports whether a request's id means the disk of that directory.
	identifies(id, dir string) bool
	// disconnect undoes all that connecting a disk did or began, and leaves its directory
	// without a record. It fails if the disk is in use.
	disconnect(ctx context.Context, dir string) error
}

// New returns a manager. It touches nothing until it is run or given a volume.
func New(opts Options) (*Manager, error) { return newManager(opts, newHost()) }

func newManager(opts Options, h *host) (_ *Manager, err error) {
	if opts.RootDir, err = filepath.Abs(cmp.Or(opts.RootDir, poddir.DefaultRoot)); err != nil {
		return nil, fmt.Errorf("scsi: Options.RootDir: %w", err)
	}
	transports := []transport{&iscsi{host: h, secrets: opts.Secrets, recorder: opts.Recorder}, fibreChannel{h}}
	return &Manager{opts: opts, host: h, transports: transports}, nil
}

// Plugins returns a new map for [volume.Options].
func (m *Manager) Plugins() map[string]volume.Plugin {
	plugins := map[string]volume.Plugin{}
	for _, t := range m.transports {
		plugins[t.pluginName()] = plugin{m, t}
	}
	return plugins
}

// Run releases the disks that no pod uses, also those that an earlier agent left, until ctx
// ends. It then returns nil, and leaves all mounts in place. Call it once, when no other agent
// uses the root directory.
func (m *Manager) Run(ctx context.Context) error {
	log := logr.FromContextOrDiscard(ctx).WithName("scsi")
	m.releases.Go(func(ctx context.Context) {
		for retries := releaseRetries.Retrier(); ; {
			err := m.load()
			if err == nil {
				m.releaseUnclaimed()
				m.wakeNode()
				return
			}
			log.Error(err, "Can't list the node's disks; still trying")
			if retries.Wait(ctx) != nil {
				return
			}
		}
	})
	m.releases.Run(logr.NewContext(ctx, log))
	return nil
}

// load finds the disks of earlier agents, unless that has been done.
func (m *Manager) load() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.disks != nil {
		return nil
	}
	found := map[string]*disk{}
	for _, t := range m.transports {
		for _, mode := range []v1.PersistentVolumeMode{v1.PersistentVolumeFilesystem, v1.PersistentVolumeBlock} {
			dirs, err := t.listDisks(m.parentDir(t, mode))
			if err != nil {
				return err
			}
			for _, dir := range slices.DeleteFunc(dirs, isSpare) {
				found[dir] = newDisk(t, mode, dir)
			}
		}
	}
	m.disks = found
	return nil
}

const blockDirName = "volumeDevices"

// parentDir holds a transport's disks. The kubelet does not escape the plugin's name here.
func (m *Manager) parentDir(t transport, mode v1.PersistentVolumeMode) string {
	dir := filepath.Join(m.opts.RootDir, "plugins", t.pluginName())
	if mode == v1.PersistentVolumeBlock {
		return filepath.Join(dir, blockDirName)
	}
	return dir
}

// change calls edit under the lock.
func (m *Manager) change(edit func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
}
