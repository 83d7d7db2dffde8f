package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/poddir"
)

const reasonFailedMount = "FailedMount"

// Manager is the hook that provides pods' volumes. It is safe for concurrent use.
type Manager struct {
	opts        Options
	pluginNames []string // sorted
	refreshes   background.Group
	persistent  background.NameLocks // by the name of a local volume, or the path of an NFS one
	// mountMemory is a field so that the rest can be tested without root.
	mountMemory func(dir string, fs memoryFS) error

	mu   sync.Mutex
	pods map[types.UID]*podVolumes
}

var (
	_ nodekit.Admitter            = (*Manager)(nil)
	_ nodekit.Preparer            = (*Manager)(nil)
	_ nodekit.PodUpdater          = (*Manager)(nil)
	_ nodekit.SandboxConfigurer   = (*Manager)(nil)
	_ nodekit.ContainerConfigurer = (*Manager)(nil)
	_ nodekit.Cleaner             = (*Manager)(nil)
	_ nodekit.LeftoverLister      = (*Manager)(nil)
)

// podVolumes is what a Manager remembers of a pod.
type podVolumes struct {
	dir podDir
	pod atomic.Pointer[v1.Pod] // the newest
	// volumes has each of the pod's volumes by name. It never changes.
	volumes map[string]*volume
	// alive ends when cleanup begins.
	alive context.Context
	end   context.CancelFunc

	mu sync.Mutex
	// outdated volumes wait for the pause after the last rewrite to end.
	outdated []*volume
	pausing  bool
	// groups and gauges are those of the volumes that have been set up.
	groups []int64
	gauges []*gauge
}

// volume is one volume of a pod.
type volume struct {
	spec *v1.Volume
	// queued says that a refresh has been started and has yet to read anything.
	queued atomic.Bool
	// tally is nil until it is known which plugin provides the volume, and for a CSI one.
	tally atomic.Pointer[tally]

	// mu is held while the volume's files are worked on, and guards what follows.
	mu background.Mutex
	// source, dirName and bound are set when the volume is first set up, and never change.
	source  *Source
	dirName string
	bound   *v1.PersistentVolume
	retry   retry
}

func (v *volume) isBlock() bool { return Spec{PersistentVolume: v.bound}.isBlock() }

// New returns a manager. It touches nothing until it is given a pod.
func New(opts Options) (*Manager, error) {
	var err error
	if opts.RootDir, err = filepath.Abs(cmp.Or(opts.RootDir, poddir.DefaultRoot)); err != nil {
		return nil, fmt.Errorf("volume: Options.RootDir: %w", err)
	}
	if opts.Node == nil {
		opts.Node = func() *v1.Node { return &v1.Node{} }
	}
	opts.UsagePeriod = cmp.Or(opts.UsagePeriod, time.Minute)
	opts.Plugins = maps.Clone(opts.Plugins)
	m := &Manager{
		opts:        opts,
		pluginNames: slices.Sorted(maps.Keys(opts.Plugins)),
		mountMemory: mountMemory,
		pods:        map[types.UID]*podVolumes{},
	}
	for _, name := range m.pluginNames {
		if err := poddir.CheckName(escape(name)); err != nil {
			return nil, fmt.Errorf("volume: Options.Plugins: %w", err)
		}
		if m.isBuiltIn(name) {
			return nil, fmt.Errorf("volume: Options.Plugins: the name %q is taken by a built-in kind", name)
		}
	}
	if opts.Objects != nil {
		opts.Objects.OnChange(m.refreshPod)
	}
	if opts.Tokens != nil {
		opts.Tokens.OnChange(m.refreshPod)
	}
	if opts.Certificates != nil {
		opts.Certificates.OnChange(m.refreshPod)
	}
	return m, nil
}

// Run keeps volumes' files current until ctx ends, and then returns nil and leaves
// them in place. Call it once.
func (m *Manager) Run(ctx context.Context) error {
	m.refreshes.Run(ctx)
	if m.opts.Certificates != nil {
		m.mu.Lock()
		pods := slices.Collect(maps.Keys(m.pods))
		m.mu.Unlock()
		for _, uid := range pods {
			m.opts.Certificates.Forget(uid)
		}
	}
	return nil
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "volume" }

// PreparePod sets up or adopts all of a pod's volumes at once. If some fail, it
// returns a [*nodekit.WaitError], and the others are kept current all the same.
func (m *Manager) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	p, err := m.track(args.Pod)
	if err != nil {
		return &nodekit.WaitError{Reason: reasonFailedMount, Err: err}
	}
	m.update(p, args.Pod)

	used := usedVolumes(args.Pod)
	failures := make([]error, len(args.Pod.Spec.Volumes))
	var all sync.WaitGroup
	for i := range args.Pod.Spec.Volumes {
		if name := args.Pod.Spec.Volumes[i].Name; used.Has(name) {
			all.Go(func() { failures[i] = m.ensure(ctx, p, p.volumes[name]) })
		}
	}
	all.Wait()
	if err := errors.Join(failures...); err != nil {
		return &nodekit.WaitError{Reason: reasonFailedMount, Err: err}
	}
	return nil
}

// UpdatePod has the pod's downward API files rewritten, and its CSI volumes refreshed. It
// does not wait for that.
func (m *Manager) UpdatePod(_ context.Context, args nodekit.PodArgs) error {
	if p := m.lookUp(args.Pod.UID); p != nil {
		m.update(p, args.Pod)
	}
	if m.opts.CSI != nil {
		m.opts.CSI.Refresh(args.Pod.UID)
	}
	return nil
}

func (m *Manager) update(p *podVolumes, pod *v1.Pod) {
	if p.pod.Swap(pod) == pod {
		return
	}
	var affected []*volume
	for _, v := range p.volumes {
		if showsPodChanges(v.spec) {
			affected = append(affected, v)
		}
	}
	m.refresh(p, affected...)
}

func (m *Manager) lookUp(uid types.UID) *podVolumes {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.pods[uid]
}

// track returns the record of a pod, which it makes if there is none.
func (m *Manager) track(pod *v1.Pod) (*podVolumes, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[pod.UID]; p != nil {
		return p, nil
	}
	dir, err := poddir.Path(m.opts.RootDir, pod.UID)
	if err != nil {
		return nil, err
	}
	p := &podVolumes{dir: podDir(dir), volumes: make(map[string]*volume, len(pod.Spec.Volumes))}
	p.pod.Store(pod)
	p.alive, p.end = context.WithCancel(context.Background())
	for _, spec := range pod.Spec.Volumes {
		p.volumes[spec.Name] = &volume{spec: &spec} // a copy, so as not to keep this version of the pod alive
	}
	m.pods[pod.UID] = p
	return p, nil
}

// ensure sets up a volume, unless that has been done and can't have been lost.
func (m *Manager) ensure(ctx context.Context, p *podVolumes, v *volume) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	spec := Spec{Pod: p.pod.Load(), Volume: v.spec, PersistentVolume: v.bound}
	var err error
	switch {
	case v.source == nil:
		err = m.setUpFirst(ctx, p, v, spec)
	case v.source.External:
		// If the mount has gone, a container would write to the empty directory beneath it.
		_, _, err = m.setUp(ctx, p.dir, spec)
	}
	if err != nil {
		return setUpError(v, err)
	}
	return nil
}

func (m *Manager) setUpFirst(ctx context.Context, p *podVolumes, v *volume, spec Spec) (err error) {
	if spec.PersistentVolume, err = m.resolveClaim(ctx, spec); err != nil {
		return err
	}
	if err := cmp.Or(poddir.CheckName(spec.dirName()), m.checkKind(spec), checkMode(spec)); err != nil {
		return err
	}
	source, dirName, err := m.setUpObserved(ctx, p, v, spec)
	if stale, ok := errors.AsType[staleError](err); ok {
		m.retryLater(p, v, stale.cause)
	} else if err != nil {
		return err
	}
	if spec.readOnly() {
		source.ReadOnly = true
		source.SELinuxRelabel = false // Labels are part of the files, and others may rely on them.
	}
	v.source, v.dirName, v.bound = &source, dirName, spec.PersistentVolume

	p.mu.Lock()
	defer p.mu.Unlock()
	if gid, ok := groupOf(v.bound); ok {
		p.groups = append(p.groups, gid)
	}
	if g := m.gaugeFor(spec, source, dirName); g != nil {
		p.gauges = append(p.gauges, g)
	}
	return nil
}

// setUpError has the form of the kubelet's message, which alerts look for.
func setUpError(v *volume, err error) error {
	return fmt.Errorf("MountVolume.SetUp failed for volume %q : %w", v.spec.Name, err)
}

// setUp also returns the volume's name in paths.
func (m *Manager) setUp(ctx context.Context, dir podDir, spec Spec) (_ Source, dirName string, _ error) {
	if m.isCSI(spec) {
		return m.setUpCSI(ctx, spec)
	}
	source, err := m.setUpByKind(ctx, dir, spec)
	return source, spec.dirName(), err
}

func (m *Manager) setUpByKind(ctx context.Context, dir podDir, spec Spec) (Source, error) {
	if name, ok := m.pluginFor(spec); ok {
		if spec.isBlock() {
			return setUpDevice(ctx, m.opts.Plugins[name].(BlockPlugin), dir.devices(name), spec)
		}
		return m.setUpByPlugin(ctx, name, dir.volume(name, spec), spec)
	}
	switch source, bound := spec.Volume, spec.PersistentVolume; {
	case spec.isLocal():
		return m.setUpLocal(ctx, dir, spec)
	case spec.nfs() != nil:
		return m.setUpNFS(ctx, dir, spec)
	case bound != nil:
		return setUpHostPath(bound.Spec.HostPath)
	case source.HostPath != nil:
		return setUpHostPath(source.HostPath)
	case source.Image != nil:
		return Source{ReadOnly: true}, nil // The image depends on the sandbox's handler.
	case source.EmptyDir != nil:
		return m.setUpEmptyDir(ctx, dir, spec)
	default:
		return m.setUpProjection(ctx, dir, spec)
	}
}

func (m *Manager) pluginFor(spec Spec) (name string, ok bool) {
	for _, name := range m.pluginNames {
		if m.opts.Plugins[name].Provides(spec) {
			return name, true
		}
	}
	return "", false
}

func setUpDevice(ctx context.Context, plugin BlockPlugin, dir string, spec Spec) (Source, error) {
	if err := makeDirs(dir); err != nil {
		return Source{}, err
	}
	return plugin.SetUpDevice(ctx, SetUpArgs{Spec: spec, Dir: dir})
}

func (m *Manager) setUpByPlugin(ctx context.Context, name, dir string, spec Spec) (Source, error) {
	if err := makeDirs(dir); err != nil {
		return Source{}, err
	}
	source, err := m.opts.Plugins[name].SetUp(ctx, SetUpArgs{Spec: spec, Dir: dir})
	if err == nil && source.ApplyFSGroup && !source.ReadOnly && !spec.readOnly() {
		err = fsgroup.Apply(ctx, source.Path, spec.Pod)
	}
	return source, err
}
