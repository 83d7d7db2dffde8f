// Package pacer has a busy node finish starting some pods before it begins on more.
//
// Starting a pod takes CPU time, most of it the runtime's. If a hundred pods begin at once,
// they share the CPUs and all are late. Taken a few at a time, the last is no later, and
// the average pod waits half as long.
//
//	hooks = append(hooks, pacer.New(pacer.Options{}))
//
// A pod takes a slot before its sandbox is made, and gives it back once its first container
// has started. Pods wait in the order of their priority, and then of their arrival.
// Nothing but a lack of CPU time holds a pod back:
//
//   - While a CPU is idle, as when pods wait for pulls or for their network, more are let in.
//   - A pod loses its slot after a second, and goes on without.
//   - A critical pod never waits, and nor does a restart of a container.
package pacer

import (
	"cmp"
	"context"
	"math"
	"runtime"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/slots"
)

const (
	// maxHold is how long a pod may keep its slot.
	maxHold = time.Second
	// idleCheckPeriod is how often one more pod is let in if a CPU is idle.
	idleCheckPeriod = 20 * time.Millisecond
	// slotsPerCPU is more than one, because a start also waits for the disk and the kernel.
	slotsPerCPU = 2
)

// Options configure a [Pacer]. The zero value suits a node that has its machine to itself.
type Options struct {
	// Slots is how many pods start at once while no CPU is idle. The default is two for each CPU.
	Slots uint
	// HasIdleCPU reports whether the machine could do more right now. It must not block.
	// The default asks Linux how many threads can run, and is true on other systems.
	HasIdleCPU func() bool
}

// A Pacer is a [nodekit.Hook]. It should come after the hooks that may wait in
// ConfigureSandbox. It needs no Run, and has no timer while no pod is starting.
type Pacer struct {
	queue      *slots.Queue
	hasIdleCPU func() bool

	mu sync.Mutex
	// holders are the pods that were given a slot, and have not started yet.
	holders map[types.UID]*holder
	// sandboxed are the pods whose sandbox was ready when it was last seen.
	sandboxed map[types.UID]bool
	// checksIdle is set while a check for idle CPUs is due.
	checksIdle bool
}

type holder struct {
	ticket *slots.Ticket
	expiry *time.Timer
}

// New returns a pacer.
func New(opts Options) *Pacer {
	p := &Pacer{
		queue:      slots.NewQueue(cmp.Or(int(opts.Slots), slotsPerCPU*runtime.NumCPU())),
		hasIdleCPU: opts.HasIdleCPU,
		holders:    map[types.UID]*holder{},
		sandboxed:  map[types.UID]bool{},
	}
	if p.hasIdleCPU == nil {
		p.hasIdleCPU = hostHasIdleCPU
	}
	return p
}

// HookName implements [nodekit.Hook].
func (*Pacer) HookName() string { return "pacer" }

// ConfigureSandbox implements [nodekit.SandboxConfigurer]. It changes nothing, and waits for a slot.
func (p *Pacer) ConfigureSandbox(ctx context.Context, args nodekit.SandboxArgs) error {
	pod := args.Pod
	if p.hasSandbox(pod.UID) {
		return nil // No sandbox is being made.
	}
	p.giveBack(pod.UID) // An earlier attempt has failed.

	ticket := p.queue.Join(priority(pod))
	if nodekit.IsCritical(pod) && !background.IsClosed(ticket.Granted()) {
		p.queue.GrantExtra()
	}
	if err := p.await(ctx, ticket); err != nil {
		ticket.Leave()
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.holders[pod.UID] = &holder{ticket: ticket, expiry: time.AfterFunc(maxHold, ticket.Leave)}
	return nil
}

// AmendStatus implements [nodekit.StatusAmender]. It changes nothing, and sees how far the pod has come.
func (p *Pacer) AmendStatus(args nodekit.StatusArgs) {
	uid, sandbox := args.Pod.UID, args.State.ReadySandbox()
	p.noteSandbox(uid, sandbox != nil)
	if sandbox == nil {
		return
	}
	for i := range args.State.Containers {
		instance := &args.State.Containers[i]
		if instance.Sandbox == sandbox.ID && instance.Phase != nodekit.ContainerCreated {
			p.giveBack(uid)
			return
		}
	}
}

// ReleasePod implements [nodekit.Releaser].
func (p *Pacer) ReleasePod(_ context.Context, args nodekit.EndArgs) error {
	p.giveBack(args.UID)
	p.noteSandbox(args.UID, false)
	return nil
}

func priority(pod *v1.Pod) int {
	if nodekit.IsCritical(pod) {
		return math.MaxInt // A static pod may have no number.
	}
	return int(ptr.Deref(pod.Spec.Priority, 0))
}

func (p *Pacer) await(ctx context.Context, ticket *slots.Ticket) error {
	if background.IsClosed(ticket.Granted()) {
		return nil
	}
	p.keepCheckingIdle()
	select {
	case <-ticket.Granted():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// keepCheckingIdle lets pods in while a CPU is idle, until none waits.
func (p *Pacer) keepCheckingIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.checksIdle || p.queue.Waiting() == 0 {
		return
	}
	p.checksIdle = true
	time.AfterFunc(idleCheckPeriod, func() {
		if p.hasIdleCPU() {
			p.queue.GrantExtra()
		}
		p.mu.Lock()
		p.checksIdle = false
		p.mu.Unlock()
		p.keepCheckingIdle()
	})
}

func (p *Pacer) giveBack(pod types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if h := p.holders[pod]; h != nil {
		h.expiry.Stop()
		h.ticket.Leave()
		delete(p.holders, pod)
	}
}

func (p *Pacer) hasSandbox(pod types.UID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sandboxed[pod]
}

func (p *Pacer) noteSandbox(pod types.UID, isReady bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if isReady {
		p.sandboxed[pod] = true
	} else {
		delete(p.sandboxed, pod)
	}
}
