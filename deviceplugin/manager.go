package deviceplugin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

// Options configure a [Manager]. The zero value works, as root.
type Options struct {
	// Dir has kubelet.sock, the plugins' sockets and the checkpoint. The default is
	// /var/lib/kubelet/device-plugins, where plugins look whatever the node's root directory is.
	Dir string
	// NoSocket leaves kubelet.sock and the plugins' sockets alone. Plugins then come in only
	// through [Manager.Register].
	NoSocket bool
	// RootDir holds nodekit/devices.json, which names the plugins' resources in case the
	// checkpoint is lost.
	RootDir string
	// Runtime shows what runs. Without it, a lost checkpoint can't be rebuilt, and a restored
	// pod keeps its devices even if they have gone.
	Runtime Runtime
	// Affinity returns the NUMA nodes that a container's devices should be on. That of
	// package topologymanager's Manager is one. It must not block.
	Affinity func(pod types.UID, container string) nodekit.NUMAAffinity

	// NodeChanged is called when [Manager.AmendNode] has something new to say.
	NodeChanged func()
	// Wake is called for a pod whose wait may be over, or whose devices' health has changed.
	Wake func(pod types.UID)
	// EndPod fails a new pod whose plugin has refused it. Without it, the plugin is asked again.
	EndPod   func(ctx context.Context, pod types.UID, why nodekit.Termination) error
	Recorder nodekit.EventRecorder
	// Observer sees the call with which each registration begins. Whoever sees the hooks'
	// calls sees those that are made for pods.
	Observer nodekit.Observer
	// Dial connects to plugins, in place of net.Dialer.
	Dial localgrpc.DialFunc
}

// Manager looks after the device plugins of one node. It is safe for concurrent use.
type Manager struct {
	opts  Options
	tasks background.Group
	// unsaved has Run write the files.
	unsaved chan struct{}
	// files is held to read or write the state files, and is taken before mu.
	files   background.Mutex
	written files
	// socketErr is why kubelet.sock is no longer served, or nil.
	socketErr atomic.Pointer[error]

	mu     sync.Mutex
	offers map[v1.ResourceName]*offer
	// sessions end the plugins that have registered on kubelet.sock.
	sessions map[endpoint]*session
	ledger   ledger
	// pods are those that ask for extended resources, from admission to clean-up.
	pods map[types.UID]*pod
	// waiting pods are woken when devices come.
	waiting sets.Set[types.UID]
	// withdrawn resources are still on the Node, and no plugin is expected for them.
	withdrawn sets.Set[v1.ResourceName]
	// newMachine means that whatever an existing Node offers is of an earlier machine.
	newMachine bool
	// amendedByOthers are the resources that this machine offers without a plugin.
	amendedByOthers sets.Set[v1.ResourceName]
	// sourcesSynced means that ListLeftovers has been called, so every wanted pod is known.
	sourcesSynced bool
	// changed means that the files may be out of date.
	changed  bool
	recovery recovery
	// hasStopped is nil before Run.
	hasStopped func() bool
}

// pod is what the manager knows of a pod besides its grants.
type pod struct {
	spec *v1.Pod
	// restored means that it was admitted before the manager started.
	restored bool
	// prepared means that its sandbox may have been made with its devices, so they stay.
	prepared bool
	released bool
	// lastHealth is that of its devices when it was released, by container.
	lastHealth map[string][]v1.ResourceStatus
}

// New returns a manager. It changes nothing until its first hook or [Manager.Run] is called.
func New(opts Options) (*Manager, error) {
	opts.Dir = cmp.Or(opts.Dir, pluginapi.DevicePluginPath)
	if err := unixsocket.Check(filepath.Join(opts.Dir, socketName)); err != nil && !opts.NoSocket {
		return nil, fmt.Errorf("deviceplugin: %w", err)
	}
	if opts.Affinity == nil {
		opts.Affinity = func(types.UID, string) nodekit.NUMAAffinity { return nodekit.NUMAAffinity{} }
	}
	if opts.NodeChanged == nil {
		opts.NodeChanged = func() {}
	}
	if opts.Wake == nil {
		opts.Wake = func(types.UID) {}
	}
	return &Manager{
		opts:       opts,
		unsaved:    make(chan struct{}, 1),
		offers:     map[v1.ResourceName]*offer{},
		sessions:   map[endpoint]*session{},
		ledger:     ledger{},
		pods:       map[types.UID]*pod{},
		waiting:    sets.New[types.UID](),
		withdrawn:  sets.New[v1.ResourceName](),
		newMachine: isNewMachine(opts),
		recovery:   newRecovery(),
	}, nil
}

// Run serves plugins and keeps the checkpoint current until ctx ends, and then returns nil.
// It first deletes the sockets in the directory, which is the plugins' cue to register again.
// It fails at once if it can't serve, or if a state file is from a later release.
func (m *Manager) Run(ctx context.Context) error {
	if err := m.Load(ctx); err != nil {
		return err
	}
	if !m.opts.NoSocket {
		listener, err := m.listen()
		if err != nil {
			return fmt.Errorf("deviceplugin: %w", err)
		}
		m.tasks.Go(func(ctx context.Context) { m.serve(ctx, listener) })
	}
	m.mu.Lock()
	m.hasStopped = func() bool { return ctx.Err() != nil }
	m.mu.Unlock()
	m.tasks.Go(m.keepSaved)
	m.tasks.Run(ctx)
	// A kubelet may be next.
	if err := m.save(); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Leaving an outdated checkpoint of devices")
	}
	return nil
}

func (m *Manager) keepSaved(ctx context.Context) {
	retries := backoff.Policy{Initial: 250 * time.Millisecond, Max: 30 * time.Second}.Retrier()
	for {
		err := m.open(ctx)
		if err == nil {
			err = m.save()
		}
		if err != nil {
			if retries.Fresh() && ctx.Err() == nil {
				logr.FromContextOrDiscard(ctx).Error(err, "Could not bring the checkpoint of devices up to date, and will keep trying")
			}
			if retries.Wait(ctx) != nil {
				return
			}
			continue
		}
		retries.Reset()
		select {
		case <-ctx.Done():
			return
		case <-m.unsaved:
		}
	}
}

// markChanged has the files written soon. The caller holds the lock.
func (m *Manager) markChanged() {
	m.changed = true
	background.Notify(m.unsaved)
}

// wakeWaiting has the pods that wait try again. The caller does not hold the lock.
func (m *Manager) wakeWaiting() {
	m.mu.Lock()
	waiting := slices.Collect(maps.Keys(m.waiting))
	clear(m.waiting)
	m.mu.Unlock()
	for _, uid := range waiting {
		m.opts.Wake(uid)
	}
}

// wakeWaitingSoon is wakeWaiting for a caller that holds the lock.
func (m *Manager) wakeWaitingSoon() {
	m.tasks.Go(func(context.Context) { m.wakeWaiting() })
}

// wait returns the error of a pod that is to be woken. The caller holds the lock.
func (m *Manager) wait(uid types.UID, format string, args ...any) error {
	m.waiting.Insert(uid)
	return &nodekit.WaitError{Reason: "WaitingForDevices", Err: fmt.Errorf(format, args...)}
}
