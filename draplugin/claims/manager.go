package claims

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/draplugin/internal/calls"
)

// Drivers reaches a node's DRA drivers. No method may block.
type Drivers interface {
	// Client returns a client for one call, or says why the driver can't be reached.
	Client(driver string) (drav1.DRAPluginClient, error)
	// Health returns a device's health, but for the ResourceID, and whether the
	// driver has a current report on it.
	Health(driver, pool, device string) (health v1.ResourceHealth, ok bool)
	// OnChange adds a function to call when either answer changes for a driver.
	OnChange(func(driver string))
}

// Getter reads a claim from the API server, not from a cache.
type Getter func(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error)

// Runtime tells whether a pod still runs. A lifecycle.Runtime is one.
type Runtime interface {
	ObservePod(ctx context.Context, uid types.UID) (*nodekit.PodState, error)
}

// Options configure a [Manager].
type Options struct {
	// Wake is called, and must not block, when a pod's device health has changed or
	// something that it waits for has come. lifecycle.Control.Wake is one.
	Wake func(pod types.UID)
	// Runtime lets the manager adopt the claims of a pod that is found running, with
	// no need of driver or API server. Without it they are prepared again, and
	// until then none of the pod's containers can restart.
	Runtime Runtime
	// CheckCDI is called before a container is given CDI devices. An error keeps it
	// from starting. See [CheckCRI]. Nil trusts the runtime.
	CheckCDI func(context.Context) error
}

// Manager prepares and unprepares claims. It is safe for concurrent use. Its only
// goroutines are its calls to drivers.
type Manager struct {
	get     Getter
	drivers Drivers
	opts    Options
	file    stateFile
	// recordsLost means that the file was damaged or missing, so that the records may be
	// incomplete or out of date.
	recordsLost bool

	mu     sync.Mutex
	claims map[types.NamespacedName]*claim
	// pods has those that name a claim or are recorded as a user of one.
	pods map[types.UID]*pod
	// revision rises with each change that the state file must reflect.
	revision uint64
}

// claim is a ResourceClaim that its drivers may have prepared.
type claim struct {
	name types.NamespacedName
	uid  types.UID
	// allocation is nil if the claim was read from the state file.
	allocation []allocated
	// users is never empty. The last stays until the claim has been unprepared.
	users map[types.UID]bool
	// parts are sorted by driver. A driver that needs no call has none.
	parts []*part
}

// allocated is a device that the scheduler has given to one of a claim's requests.
type allocated struct {
	request, driver, pool, device string
	need                          calls.Need
}

// part is one driver's share of a claim.
type part struct {
	claim  *claim
	driver string
	state  partState
	// skipsUnprepare means that the driver is not told when the claim's last user has gone.
	skipsUnprepare bool
	// devices is nil, also in the state file, unless the driver's last good answer was to a prepare.
	devices []device
	// call is nil, or is closed when the driver has answered the call under way.
	call chan struct{}
}

type partState uint8

const (
	// uncertain follows a failed call or a restart. It takes a call to leave it, either way.
	uncertain partState = iota
	unprepared
	prepared
)

type pod struct {
	// claims are those that have the pod among their users.
	claims []*claim
	// awaited is the driver or claim that the last attempt to prepare lacked.
	awaitedDriver string
	awaitedClaim  *claim
	// restored pods were admitted by an earlier agent.
	restored bool
	// unrecorded is set for a restored pod whose record may have been lost, until it is prepared.
	unrecorded *v1.Pod
	health     podHealth
}

// New reads <rootDir>/dra_manager_state, and changes nothing. If get is nil, as on a
// node with no API server, pods with claims are refused.
func New(rootDir string, get Getter, drivers Drivers, opts Options) (*Manager, error) {
	switch {
	case rootDir == "":
		return nil, errors.New("claims: the root directory is empty")
	case drivers == nil:
		return nil, errors.New("claims: drivers is nil")
	}
	if opts.Wake == nil {
		opts.Wake = func(types.UID) {}
	}
	m := &Manager{
		get: get, drivers: drivers, opts: opts,
		file: stateFile{
			path:     filepath.Join(rootDir, "dra_manager_state"),
			copyPath: filepath.Join(rootDir, "nodekit", "dra_manager_state.copy"),
		},
	}
	if err := m.Reload(); err != nil {
		return nil, err
	}
	drivers.OnChange(m.driverChanged)
	return m, nil
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "claims" }

// CountClaims returns how many claims pods use: in all, and by each driver that is called for them.
func (m *Manager) CountClaims() (all int, byDriver map[string]int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	byDriver = map[string]int{}
	for _, c := range m.claims {
		for _, p := range c.parts {
			byDriver[p.driver]++
		}
	}
	return len(m.claims), byDriver
}

// ListLeftovers names the pods that use claims, among them every recorded user.
func (m *Manager) ListLeftovers(ctx context.Context) ([]types.UID, error) {
	m.file.mu.Lock()
	err := m.file.setAside(ctx)
	m.file.mu.Unlock()
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Sorted(maps.Keys(m.pods)), nil
}

// CleanUpPod forgets the pod, whose terminal status no longer needs its devices' last health.
func (m *Manager) CleanUpPod(_ context.Context, args nodekit.EndArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[args.UID]; p != nil && len(p.claims) == 0 {
		p.health.stop()
		delete(m.pods, args.UID)
	}
	return nil
}

// pod finds or adds a pod. The caller holds the lock.
func (m *Manager) pod(uid types.UID) *pod {
	if m.pods[uid] == nil {
		m.pods[uid] = &pod{}
	}
	return m.pods[uid]
}

// join makes the pod a user of the claim. The caller holds the lock.
func (m *Manager) join(uid types.UID, c *claim) {
	if !c.users[uid] {
		p := m.pod(uid)
		p.claims = append(p.claims, c)
		c.users[uid] = true
		m.claims[c.name] = c
		m.revision++
	}
}

// leave undoes join, and drops a claim with its last user. The caller holds the lock.
func (m *Manager) leave(uid types.UID, c *claim) {
	p := m.pods[uid]
	p.claims = slices.DeleteFunc(p.claims, func(other *claim) bool { return other == c })
	delete(c.users, uid)
	if len(c.users) == 0 {
		delete(m.claims, c.name)
	}
	m.revision++
}

func (m *Manager) driverChanged(driver string) {
	m.wake(func(p *pod) bool {
		return p.awaitedDriver == driver || slices.ContainsFunc(p.claims, func(c *claim) bool {
			return slices.ContainsFunc(c.parts, func(part *part) bool { return part.driver == driver })
		})
	})
}

func (m *Manager) wake(concerned func(*pod) bool) {
	var uids []types.UID
	m.mu.Lock()
	for uid, p := range m.pods {
		if concerned(p) {
			uids = append(uids, uid)
		}
	}
	m.mu.Unlock()
	for _, uid := range uids {
		m.opts.Wake(uid)
	}
}

// claim returns the pod's claim of that name, or nil. The pod may be nil.
func (p *pod) claim(name string) *claim {
	if p != nil {
		for _, c := range p.claims {
			if c.name.Name == name {
				return c
			}
		}
	}
	return nil
}
