package userns

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/statefile"
)

// minIDsPerPod is as many as images expect to have. The host's own are the first so many.
const minIDsPerPod = 1 << 16

// Runtime tells what a pod runs with. The Runtime of package pod/criruntime is one.
type Runtime interface {
	// UserNamespaceOf returns the IDs of the pod's ready sandbox, or nil if it has none.
	UserNamespaceOf(ctx context.Context, pod types.UID) (*nodekit.IDMappings, error)
}

// Options configure a [Manager]. The zero value works.
type Options struct {
	// RootDir is the agent's directory. The default is /var/lib/kubelet.
	RootDir string
	// IDsPerPod is a multiple of 65536, which is the default.
	IDsPerPod uint32
	// Runtime, if set, makes up for a pod's file that is damaged or lost.
	Runtime Runtime
}

// Manager is the hook. It reads nothing until a pod needs it, and is safe for concurrent use.
type Manager struct {
	opts         Options
	subordinates func(context.Context) (users, groups []span, err error)

	// choosing is held from the look at the others' blocks until a pod's own is on disk.
	choosing background.Mutex

	mu sync.Mutex
	// held is nil until the pods' files have been read.
	held map[types.UID]record
	// doubtful pods may run with IDs that held lacks.
	doubtful sets.Set[types.UID]
}

var (
	_ nodekit.Restorer          = (*Manager)(nil)
	_ nodekit.SandboxConfigurer = (*Manager)(nil)
	_ nodekit.Cleaner           = (*Manager)(nil)
)

// New returns the hook.
func New(opts Options) (*Manager, error) {
	opts.RootDir = cmp.Or(opts.RootDir, poddir.DefaultRoot)
	opts.IDsPerPod = cmp.Or(opts.IDsPerPod, minIDsPerPod)
	if opts.IDsPerPod%minIDsPerPod != 0 {
		return nil, fmt.Errorf("userns: Options.IDsPerPod: %d is not a multiple of %d", opts.IDsPerPod, minIDsPerPod)
	}
	return &Manager{opts: opts, subordinates: subordinateIDs, doubtful: sets.New[types.UID]()}, nil
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "userns" }

func wantsOwnIDs(pod *v1.Pod) bool { return !ptr.Deref(pod.Spec.HostUsers, true) }

// RestorePod implements [nodekit.Restorer]. It notes that the pod may have IDs already.
func (m *Manager) RestorePod(_ context.Context, args nodekit.RestoreArgs) {
	if wantsOwnIDs(args.Pod) {
		m.change(func() { m.doubtful.Insert(args.Pod.UID) })
	}
}

// ConfigureSandbox implements [nodekit.SandboxConfigurer]. A pod gets the same IDs at every call.
func (m *Manager) ConfigureSandbox(ctx context.Context, args nodekit.SandboxArgs) error {
	if !wantsOwnIDs(args.Pod) {
		return nil
	}
	r, err := m.ensure(ctx, args.Pod.UID)
	if err != nil {
		return fmt.Errorf("spec.hostUsers: %w", err)
	}
	args.Options.UserNamespace = r.mappings()
	return nil
}

// CleanUpPod implements [nodekit.Cleaner]. It frees the pod's IDs.
func (m *Manager) CleanUpPod(_ context.Context, args nodekit.EndArgs) error {
	dir, err := poddir.Path(m.opts.RootDir, args.UID)
	if err != nil {
		return nil // Such a pod was never given a directory.
	}
	// Under the lock, a first reading of the files can't bring the record back.
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := os.Remove(filepath.Join(dir, recordName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	delete(m.held, args.UID)
	m.doubtful.Delete(args.UID)
	return nil
}

func (m *Manager) change(edit func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
}

func (m *Manager) recordOf(uid types.UID) (r record, ok bool) {
	m.change(func() { r, ok = m.held[uid] })
	return r, ok
}

// ensure returns the pod's IDs, and chooses them if it has none.
func (m *Manager) ensure(ctx context.Context, uid types.UID) (record, error) {
	if err := m.load(ctx); err != nil {
		return record{}, err
	}
	if r, ok := m.recordOf(uid); ok {
		return r, nil
	}

	m.choosing.Lock()
	defer m.choosing.Unlock()
	if err := m.settleDoubts(ctx); err != nil {
		return record{}, err
	}
	if r, ok := m.recordOf(uid); ok {
		return r, nil
	}
	block, err := m.choose(ctx)
	if err != nil {
		return record{}, err
	}
	r := recordOfBlock(block)
	return r, m.save(uid, r)
}

// load reads the pods' files, once.
func (m *Manager) load(ctx context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.held != nil {
		return nil
	}
	pods := poddir.Parent(m.opts.RootDir)
	entries, err := os.ReadDir(pods)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	held := map[types.UID]record{}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		uid, path := types.UID(entry.Name()), filepath.Join(pods, entry.Name(), recordName)
		data, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		var r record
		if err == nil {
			r, err = decodeRecord(data)
		}
		if err != nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Going by the runtime for a pod's user namespace", "file", path)
			m.doubtful.Insert(uid)
			continue
		}
		held[uid] = r
	}
	m.held = held
	return nil
}

// settleDoubts records what the doubtful pods run with. The caller holds [Manager.choosing].
func (m *Manager) settleDoubts(ctx context.Context) error {
	var doubtful []types.UID
	m.change(func() { doubtful = m.doubtful.UnsortedList() })
	for _, uid := range doubtful {
		var ids *nodekit.IDMappings
		if _, known := m.recordOf(uid); !known && m.opts.Runtime != nil {
			var err error
			if ids, err = m.opts.Runtime.UserNamespaceOf(ctx, uid); err != nil {
				return fmt.Errorf("finding the IDs of pod %s, whose record is lost: %w", uid, err)
			}
		}
		if err := m.settleDoubt(uid, ids); err != nil {
			return err
		}
	}
	return nil
}

func (m *Manager) settleDoubt(uid types.UID, ids *nodekit.IDMappings) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	// The pod may have been cleaned up while the runtime was asked.
	if ids != nil && m.doubtful.Has(uid) {
		r := recordOfMappings(ids)
		if err := m.write(uid, r); err != nil {
			return err
		}
		m.held[uid] = r
	}
	m.doubtful.Delete(uid)
	return nil
}

// choose returns a free block. The host's settings are read each time, so an edit needs no restart.
func (m *Manager) choose(ctx context.Context) (span, error) {
	users, groups, err := m.subordinates(ctx)
	if err != nil {
		return span{}, err
	}
	from := "the subordinate IDs of user " + owner
	if len(users) == 0 && len(groups) == 0 {
		users, groups, from = []span{usable}, []span{usable}, "the host's IDs"
	}
	pool := newPool(users, groups, uint64(m.opts.IDsPerPod))
	if pool.size() == 0 {
		return span{}, fmt.Errorf("%s hold no block of %d users and groups that begins at a multiple of that", from, m.opts.IDsPerPod)
	}

	var records []record
	m.change(func() { records = slices.Collect(maps.Values(m.held)) })
	var held []span
	for _, r := range records {
		for _, mapping := range r.all() {
			held = append(held, mapping.onHost())
		}
	}
	// At random, what a pod leaves on the host is unlikely to belong to the next one.
	block, ok := pool.findFree(rand.Uint64N(pool.size()), held)
	if !ok {
		return span{}, fmt.Errorf("could not find an empty slot to allocate a user namespace: pods have all %d in %s", pool.size(), from)
	}
	return block, nil
}

func (m *Manager) save(uid types.UID, r record) error {
	if err := m.write(uid, r); err != nil {
		return err
	}
	m.change(func() { m.held[uid] = r })
	return nil
}

func (m *Manager) write(uid types.UID, r record) error {
	dir, err := poddir.Path(m.opts.RootDir, uid)
	if err != nil {
		return err
	}
	if err := exactmode.MkdirAll(dir, poddir.Mode); err != nil {
		return err
	}
	data, _ := json.Marshal(r) // Numbers always encode.
	return statefile.Write(filepath.Join(dir, recordName), data)
}
