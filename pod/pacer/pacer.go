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
//   - A pod loses its slot after a second, and goes on without. It does after a tenth of one
//     if its sandbox fails, or if its container has to wait, as for an image.
//   - A critical pod never waits, and nor does a restart of a container.
package pacer

import (
	"cmp"
	"context"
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
	// maxGap is how long it may keep it between its sandbox and its first container.
	maxGap = 100 * time.Millisecond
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
// ConfigureSandbox or ConfigureContainer. It needs no Run, and has no timer while no pod is starting.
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
	// expiry takes the slot away, at the deadline at the latest.
	expiry   *time.Timer
	deadline time.Time
	// hasContainer means that the pod's first container is being made.
	hasContainer bool
}

// New returns a pacer.
func New(opts Options) *Pacer {
	cpus := countHostCPUs()
	p := &Pacer{
		queue:      slots.NewQueue(cmp.Or(int(opts.Slots), slotsPerCPU*cpus)),
		hasIdleCPU: opts.HasIdleCPU,
		holders:    map[types.UID]*holder{},
		sandboxed:  map[types.UID]bool{},
	}
	if p.hasIdleCPU == nil {
		p.hasIdleCPU = func() bool { return hostHasIdleCPU(cpus) }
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

	ticket := p.join(pod)
	if err := p.await(ctx, ticket); err != nil {
		ticket.Leave()
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	h := &holder{ticket: ticket, deadline: time.Now().Add(maxHold), expiry: time.AfterFunc(maxHold, ticket.Leave)}
	p.holders[pod.UID] = h
	// The context ends with the attempt to make the sandbox, whether that worked or not.
	context.AfterFunc(ctx, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.holders[pod.UID] == h && !h.hasContainer {
			h.expiry.Reset(min(maxGap, time.Until(h.deadline)))
		}
	})
	return nil
}

// ConfigureContainer implements [nodekit.ContainerConfigurer]. It changes nothing. Being called
// means that the earlier hooks are done, and so that the pod is not waiting for an image.
func (p *Pacer) ConfigureContainer(_ context.Context, args nodekit.ContainerArgs) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if h := p.holders[args.Pod.UID]; h != nil {
		h.hasContainer = true
		h.expiry.Reset(time.Until(h.deadline))
	}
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

func (p *Pacer) join(pod *v1.Pod) *slots.Ticket {
	if nodekit.IsCritical(pod) {
		return p.queue.Take()
	}
	return p.queue.Join(int(ptr.Deref(pod.Spec.Priority, 0)))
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
