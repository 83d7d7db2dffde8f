package heartbeat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/trouble"
)

var errNotChecked = errors.New("the container runtime has not been checked yet")

// A Heartbeat keeps one Node up to date. It is safe for concurrent use, and only
// the methods that take a context block.
type Heartbeat struct {
	name    string
	runtime Runtime
	opts    Options
	network hostNetwork
	events  event.Subject
	// nodes and leases are nil without an API server.
	nodes  corev1.NodeInterface
	leases coordinationv1.LeaseInterface
	// woken tells the writer of a change that is not to wait for its pace.
	woken chan struct{}

	nodeTrouble, leaseTrouble trouble.Latch

	mu           sync.Mutex
	facts        facts
	amenders     []Amender
	requirements []func() error
	declarers    []func(RuntimeStatus) []string
	// stored is the API server's latest copy, or nil before the first.
	stored *v1.Node
	// recalled stands in for stored until then. It may be nil.
	recalled *v1.Node
	// confirmed is stored, or nil if that has been deleted or a write may yet change it.
	confirmed *v1.Node
	// deleted means that the API server no longer has stored.
	deleted bool
	startup startup
	view    atomic.Pointer[view]
}

// view is what readers see of one moment.
type view struct {
	node       *v1.Node
	confirmed  *v1.Node
	registered bool
	hostIPs    []netip.Addr
	networkErr error
	settling   bool
	outdated   chan struct{} // closed when another view takes over
}

// New measures the host and returns a heartbeat for the named node. It contacts
// neither the runtime nor the API server.
func New(name string, runtime Runtime, opts Options) (*Heartbeat, error) {
	return newOnHost(name, runtime, opts, os.DirFS("/"), systemNetwork{})
}

func newOnHost(name string, runtime Runtime, opts Options, root fs.FS, network hostNetwork) (*Heartbeat, error) {
	if name == "" || runtime == nil {
		return nil, errors.New("heartbeat: a node name and a runtime are needed")
	}
	if err := opts.complete(); err != nil {
		return nil, fmt.Errorf("heartbeat: %w", err)
	}
	capacity, err := measureCapacity(root, opts)
	if err != nil {
		return nil, fmt.Errorf("heartbeat: measure capacity: %w", err)
	}
	h := &Heartbeat{name: name, runtime: runtime, opts: opts, network: network, events: event.Node(opts.Recorder, name), woken: make(chan struct{}, 1)}
	if opts.API != nil {
		if err := h.connect(opts.API); err != nil {
			return nil, fmt.Errorf("heartbeat: %w", err)
		}
	}
	initial := facts{
		capacity:   capacity,
		info:       systemInfo(root, opts.Version),
		ips:        chooseIPs(context.Background(), name, opts.NodeIPs, network),
		notReady:   errNotChecked,
		networkErr: errNotChecked,
		settling:   true,
	}
	if opts.Reserved != nil {
		initial.reserved = opts.Reserved(capacity.DeepCopy())
	}
	h.update(func() { h.facts = initial })
	return h, nil
}

func (h *Heartbeat) connect(api *rest.Config) error {
	// The loops pace themselves. A limiter of the caller's might be shared.
	config := rest.CopyConfig(api)
	config.RateLimiter, config.QPS = nil, -1
	core, err := corev1.NewForConfig(config)
	if err != nil {
		return err
	}
	coordination, err := coordinationv1.NewForConfig(config)
	if err != nil {
		return err
	}
	h.nodes, h.leases = core.Nodes(), coordination.Leases(v1.NamespaceNodeLease)
	return nil
}

// Run keeps the Node up to date until ctx ends, and then returns nil. It retries
// every failure. Call it once.
func (h *Heartbeat) Run(ctx context.Context) error {
	ctx = logr.NewContext(ctx, logr.FromContextOrDiscard(ctx).WithName("heartbeat"))
	h.events.Normalf("Starting", "Starting kubelet.")
	var loops sync.WaitGroup
	if h.nodes != nil {
		loops.Go(func() { h.keepNode(ctx) })
		loops.Go(func() { h.keepLease(ctx) })
	}
	h.monitor(ctx)
	loops.Wait()
	return nil
}

// Node returns the API server's latest copy with this agent's facts laid over
// it, or until there is one, the Node that would be registered, which has no UID. It
// is never nil and must not be changed.
func (h *Heartbeat) Node() *v1.Node { return h.view.Load().node }

// Changed returns a channel that is closed when the answer of another method
// may have changed. To miss nothing, take the channel first and then ask.
func (h *Heartbeat) Changed() <-chan struct{} { return h.view.Load().outdated }

// HostIPs returns the node's primary address and, if it has one, an address of the
// other family. The list is empty if the host has no usable address, and must not
// be changed.
func (h *Heartbeat) HostIPs() []netip.Addr { return h.view.Load().hostIPs }

// NetworkReady returns why pods that need a network of their own can't start
// yet, or nil if they can.
func (h *Heartbeat) NetworkReady() error { return h.view.Load().networkErr }

// SetPressure sets v1.NodeMemoryPressure, v1.NodeDiskPressure or v1.NodePIDPressure.
// Other conditions are ignored. One that is never set is false, though a Node that
// had it before the agent restarted keeps it for a minute.
func (h *Heartbeat) SetPressure(condition v1.NodeConditionType, under bool) {
	status := v1.ConditionFalse
	if under {
		status = v1.ConditionTrue
	}
	if i := slices.IndexFunc(pressures[:], func(p pressure) bool { return p.condition == condition }); i >= 0 {
		h.update(func() { h.facts.pressure[i] = status })
	}
}

// update calls change with the lock held, and publishes the result.
func (h *Heartbeat) update(change func()) {
	h.mu.Lock()
	change()
	old := h.view.Load()
	node := h.desiredLocked(old)
	next := &view{
		node:       node,
		confirmed:  h.confirmed,
		registered: h.stored != nil && !h.deleted,
		hostIPs:    hostIPs(node.Status.Addresses, h.facts.ips),
		networkErr: h.facts.networkErr,
		settling:   h.facts.settling,
		outdated:   make(chan struct{}),
	}
	if old == nil {
		h.view.Store(next)
		h.mu.Unlock()
		return
	}
	affectsPods := !slices.Equal(old.hostIPs, next.hostIPs) || message(old.networkErr) != message(next.networkErr)
	affectsWriter := old.settling != next.settling || !equality.Semantic.DeepEqual(old.node, next.node)
	if affectsPods || affectsWriter || old.confirmed != next.confirmed || old.registered != next.registered {
		h.view.Store(next)
		close(old.outdated)
	}
	h.mu.Unlock()

	if affectsPods && h.opts.OnChange != nil {
		h.opts.OnChange()
	}
}

// desiredLocked returns the Node as it should be.
func (h *Heartbeat) desiredLocked(old *view) *v1.Node {
	var known []v1.NodeCondition
	if old != nil {
		known = old.node.Status.Conditions
	}
	node := cmp.Or(h.stored, h.recalled).DeepCopy()
	if node == nil {
		node = newNode(h.name, h.opts)
	}
	h.completeLocked(node, known)
	return node
}

// completeLocked lays the facts and the amendments over a Node.
func (h *Heartbeat) completeLocked(node *v1.Node, known []v1.NodeCondition) {
	now := time.Now()
	before := slices.Concat(node.Status.Conditions, known)
	facts := h.facts
	if !isReady(node) {
		for _, check := range h.requirements {
			facts.notReady = cmp.Or(facts.notReady, check())
		}
	}
	facts.apply(node, h.opts, known, now)
	if facts.runtime != nil {
		node.Status.DeclaredFeatures = h.declaredFeaturesLocked(*facts.runtime)
	}
	amend(node, h.amenders, before, now)
}

func message(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
