package csi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/go-logr/logr"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/poddir"
)

// Manager holds a node's CSI drivers and volumes. It is the [registration.Handler] for
// drivers, and is safe for concurrent use.
type Manager struct {
	nodeName string
	core     CoreClient
	storage  StorageClient
	node     Node
	opts     Options
	paths    layout
	selinux  selinuxHost
	born     time.Time

	tasks background.Group
	// loaded is closed once the root directory has been read.
	loaded chan struct{}
	// csiNodeOutdated wakes the writer of the CSINode.
	csiNodeOutdated chan struct{}
	// watchDriverObjects begins the watch. A node without drivers needs none.
	watchDriverObjects func()

	// mu guards what follows, and the states of volumes. The Node's writer calls AmendNode
	// under its own lock, so it is never called under this one.
	mu      sync.Mutex
	volumes map[volumeKey]*volume
	pods    map[types.UID]map[string]*publication // by their names in paths
	// unidentified are the directories whose vol_data.json is damaged.
	unidentified map[location]bool
	// recovered means that all that earlier agents left is known, and so is what pods want.
	recovered bool

	drivers map[string]*driver
	// driverObjects has the specs of the cluster's CSIDrivers. It is nil until they have been listed.
	driverObjects map[string]*storagev1.CSIDriverSpec
	// driversAreKnown means that the drivers which ran before the agent have had time to register.
	driversAreKnown bool
	hasCSINode      bool
	// showsStorageHealth means that the CSINode's status has a report, or is about to.
	showsStorageHealth bool
}

// New returns a manager. It touches nothing until it is run.
func New(nodeName string, core CoreClient, storage StorageClient, node Node, opts Options) (*Manager, error) {
	if nodeName == "" || core == nil || storage == nil || node == nil {
		return nil, errors.New("csi: a node name, both clients and the Node's writer are required")
	}
	if opts.RefreshPeriod < 0 {
		return nil, errors.New("csi: Options.RefreshPeriod is negative")
	}
	root, err := filepath.Abs(cmp.Or(opts.RootDir, poddir.DefaultRoot))
	if err != nil {
		return nil, fmt.Errorf("csi: Options.RootDir: %w", err)
	}
	opts.RefreshPeriod = cmp.Or(opts.RefreshPeriod, time.Minute)
	if opts.Wake == nil {
		opts.Wake = func(types.UID) {}
	}
	m := &Manager{
		nodeName:        nodeName,
		core:            core,
		storage:         storage,
		node:            node,
		opts:            opts,
		paths:           layout{root},
		selinux:         systemSELinux{},
		born:            time.Now(),
		loaded:          make(chan struct{}),
		csiNodeOutdated: make(chan struct{}, 1),
		volumes:         map[volumeKey]*volume{},
		pods:            map[types.UID]map[string]*publication{},
		unidentified:    map[location]bool{},
		drivers:         map[string]*driver{},
	}
	m.watchDriverObjects = sync.OnceFunc(func() { m.tasks.Go(m.followDriverObjects) })
	return m, nil
}

// Run looks after the volumes and the CSINode until ctx ends. It then returns nil, and
// leaves all mounts in place. Call it once, when no other agent uses the root directory.
func (m *Manager) Run(ctx context.Context) error {
	m.tasks.Go(m.recoverVolumes)
	m.tasks.Go(m.keepCSINode)
	m.tasks.Go(m.awaitEarlierDrivers)
	m.tasks.Run(logr.NewContext(ctx, logr.FromContextOrDiscard(ctx).WithName("csi")))
	return nil
}

// change calls edit under the lock.
func (m *Manager) change(edit func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
}

// nextRefresh returns a time about one period from now. Volumes share a few such times, so
// that an idle node wakes rarely however many it has.
func (m *Manager) nextRefresh(now time.Time) time.Time {
	const slotsPerPeriod = 4
	age := now.Sub(m.born) + m.opts.RefreshPeriod
	return m.born.Add(age.Truncate(m.opts.RefreshPeriod / slotsPerPeriod))
}
