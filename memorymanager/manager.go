package memorymanager

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/statefile"
)

// Policy is a memoryManagerPolicy.
type Policy string

// The policies. None pins nothing.
const (
	None   Policy = "None"
	Static Policy = "Static"
)

// Config is the part of a KubeletConfiguration that is about the place of memory.
type Config struct {
	// Policy is None if empty.
	Policy Policy
	// ReservedMemory is needed by the Static policy.
	ReservedMemory []v1beta1.MemoryReservation
	// NodeReserved is what the Node keeps back of its capacity. If it is not nil,
	// ReservedMemory must add up to it, so that the scheduler counts as the manager does.
	NodeReserved v1.ResourceList
}

// Options configure a [Manager]. The zero value works on Linux.
type Options struct {
	// RootDir holds memory_manager_state, the kubelet's file. Without one, nothing outlives the manager.
	RootDir string
	// Affinity returns the NUMA nodes that a container's memory should be on. That of
	// package topologymanager's Manager is one. It must not block.
	Affinity func(pod types.UID, container string) nodekit.NUMAAffinity
	// Containers moves running containers whose nodes have changed. Without it, they
	// get their new nodes when they next start.
	Containers nodekit.ContainerUpdater
	// Recorder is told of a running pod that can't be pinned.
	Recorder nodekit.EventRecorder
	// Sysfs has the machine's memory. The default is /sys.
	Sysfs fs.FS
}

// Manager is the [nodekit.Hook] that pins memory. It is safe for concurrent use.
type Manager struct {
	opts   Options
	static bool
	wake   chan struct{}
	// pinned counts the containers that were given NUMA nodes at admission.
	pinned atomic.Uint64

	mu     sync.Mutex
	ledger ledger
	loaded bool
	// saved is the content of the state file.
	saved []byte
	// unclaimed pods are in the state file, and have been neither admitted nor restored.
	unclaimed sets.Set[types.UID]
	// misplaced pods may have running containers on other nodes than they should.
	misplaced sets.Set[types.UID]
}

// New returns a manager. It reads the machine's memory, and changes nothing until its
// first hook or [Manager.Run] is called.
func New(config Config, opts Options) (*Manager, error) {
	if opts.Affinity == nil {
		opts.Affinity = func(types.UID, string) nodekit.NUMAAffinity { return nodekit.NUMAAffinity{} }
	}
	if opts.Sysfs == nil {
		opts.Sysfs = os.DirFS("/sys")
	}
	m := &Manager{opts: opts, wake: make(chan struct{}, 1), unclaimed: sets.New[types.UID](), misplaced: sets.New[types.UID]()}
	m.ledger.pods = map[types.UID]grants{}
	switch cmp.Or(config.Policy, None) {
	case None:
		return m, nil
	case Static:
		m.static = true
	default:
		return nil, fmt.Errorf("memoryManagerPolicy: %q is neither %q nor %q", config.Policy, None, Static)
	}

	var err error
	if m.ledger.machine, err = readMachine(opts.Sysfs); err != nil {
		return nil, fmt.Errorf("memorymanager: reading sysfs: %w", err)
	}
	if err := m.ledger.machine.reserve(config.ReservedMemory, config.NodeReserved); err != nil {
		return nil, err
	}
	return m, nil
}

// Run keeps the state file current, and moves the running containers that must move. It
// returns nil when ctx ends, or at once an error if the file can't be read or is from a later release.
func (m *Manager) Run(ctx context.Context) error {
	if err := m.change(ctx, func() error { return nil }); err != nil {
		return err
	}
	retries := backoff.Policy{Initial: 250 * time.Millisecond, Max: 30 * time.Second}.Retrier()
	for {
		if err := cmp.Or(m.change(ctx, func() error { return m.save(m.ledger) }), m.moveMisplaced(ctx)); err != nil {
			if retries.Fresh() && ctx.Err() == nil {
				logr.FromContextOrDiscard(ctx).Error(err, "Could not bring the places of memory up to date, and will keep trying")
			}
			if retries.Wait(ctx) != nil {
				return nil
			}
			continue
		}
		retries.Reset()
		select {
		case <-ctx.Done():
			return nil
		case <-m.wake:
		}
	}
}

// change calls edit under the lock, once the state file has been read.
func (m *Manager) change(ctx context.Context, edit func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.load(logr.FromContextOrDiscard(ctx)); err != nil {
		return fmt.Errorf("memorymanager: %w", err)
	}
	return edit()
}

func (m *Manager) stateFile() string { return filepath.Join(m.opts.RootDir, "memory_manager_state") }

// CheckStart returns the error that its state file would cause in [Manager.Run]. It changes nothing.
func (m *Manager) CheckStart(context.Context) error {
	if m.opts.RootDir == "" {
		return nil
	}
	return statefile.Check(m.stateFile(), func(data []byte) error {
		_, err := decodeGrants(data)
		return err
	})
}

func (m *Manager) load(log logr.Logger) error {
	if m.loaded || m.opts.RootDir == "" {
		return nil
	}
	var pods map[types.UID]grants
	_, err := statefile.Read(log, m.stateFile(), func(data []byte) (err error) {
		m.saved = data
		pods, err = decodeGrants(data)
		return err
	})
	if err != nil {
		return err
	}
	m.loaded = true
	if m.ledger.machine == nil {
		m.misplaced = sets.KeySet(pods) // The policy has changed to None.
		return nil
	}
	maps.Copy(m.ledger.pods, pods)
	for uid, found := m.ledger.misfit(); found; uid, found = m.ledger.misfit() {
		log.Info("The machine has changed, so a pod's memory will be placed afresh", "podUID", uid)
		m.ledger = m.ledger.with(uid, nil)
	}
	m.unclaimed = sets.KeySet(m.ledger.pods)
	return nil
}

// save writes a ledger to the state file. The caller holds the lock.
func (m *Manager) save(l ledger) error {
	if m.opts.RootDir == "" {
		return nil
	}
	// The policy None needs no file of its own, and the old one is the reminder to unpin its pods.
	if l.machine == nil && (m.saved == nil || m.misplaced.Len() > 0) {
		return nil
	}
	if data := l.encode(); !bytes.Equal(data, m.saved) {
		if err := statefile.Write(m.stateFile(), data); err != nil {
			return fmt.Errorf("saving the places of memory: %w", err)
		}
		m.saved = data
	}
	return nil
}

// moveMisplaced gives running containers the nodes that the ledger has for them.
func (m *Manager) moveMisplaced(ctx context.Context) error {
	m.mu.Lock()
	misplaced, l := m.misplaced.Clone(), m.ledger
	m.mu.Unlock()
	if misplaced.Len() == 0 {
		return nil
	}
	if m.opts.Containers != nil {
		if err := m.move(ctx, misplaced, l); err != nil {
			return err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.misplaced = m.misplaced.Difference(misplaced)
	background.Notify(m.wake)
	return nil
}

func (m *Manager) move(ctx context.Context, pods sets.Set[types.UID], l ledger) error {
	everywhere, err := nodesWithMemory(m.opts.Sysfs)
	if err != nil {
		return err
	}
	live, err := m.opts.Containers.LiveContainers(ctx)
	if err != nil {
		return err
	}
	for _, c := range slices.DeleteFunc(live, func(c nodekit.LiveContainer) bool { return !pods.Has(c.PodUID) }) {
		nodes := cmp.Or(l.nodesOf(c.PodUID, c.Name), everywhere)
		if err := m.opts.Containers.UpdateContainer(ctx, c.ID, nodekit.CgroupValues{MemoryNodes: asSet(nodes)}); err != nil {
			return fmt.Errorf("moving container %s of pod %s to NUMA nodes %s: %w", c.Name, c.PodUID, nodes, err)
		}
	}
	return nil
}
