package deviceplugin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/podspec"
)

const (
	// allocateTimeout leaves time to program an FPGA. The call is then made again.
	allocateTimeout = 5 * time.Minute
	// slowCall is when a pod is told whom it is waiting for.
	slowCall = 10 * time.Second

	failedReason = "FailedAllocateDevices"
)

// PreparePod has the plugins allocate the pod's devices. That comes before the sandbox,
// because network plugins look them up then.
func (m *Manager) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	uid := args.Pod.UID
	var due []demand
	if err := m.ifDemanding(ctx, args.Pod, func() (err error) {
		due, err = m.dueBeforeSandbox(args.Pod)
		return err
	}); err != nil {
		return err
	}
	if err := m.traceDevices(ctx, uid); err != nil {
		return err
	}
	if len(due) == 0 {
		return nil
	}
	if err := m.provide(ctx, args.Pod, due); err != nil {
		m.failIfNew(uid, err)
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.pods[uid]; p != nil {
		p.prepared = true
	}
	return nil
}

// dueBeforeSandbox returns the demands to meet, which are none if the pod's sandbox is up.
func (m *Manager) dueBeforeSandbox(spec *v1.Pod) ([]demand, error) {
	p := m.pods[spec.UID]
	if p == nil || p.released {
		return nil, errors.New("the pod has not been admitted")
	}
	if m.recovery.running.Has(spec.UID) {
		p.prepared = true
	}
	if p.prepared {
		return nil, nil
	}
	placement := m.placementOf(m.ledger, spec)
	for _, d := range placement.demands {
		if err := m.awaitPlugin(spec.UID, d.resource); err != nil {
			return nil, err
		}
	}
	// With no runtime to ask, a restored pod may be using its devices.
	if p.restored && m.opts.Runtime == nil {
		return placement.demands, nil
	}
	// Devices fail, and after a reboot they may have other IDs.
	for s, g := range placement.grants {
		if inv := m.offers[s.resource].inventory(); !inv.isHealthy(g.devices) {
			maps.DeleteFunc(m.ledger[spec.UID], func(other slot, _ grant) bool { return other.resource == s.resource })
			m.markChanged()
			m.wakeWaitingSoon()
		}
	}
	return placement.demands, nil
}

func (inv inventory) isHealthy(held devices) bool {
	for id := range held {
		if !inv.devices[id].healthy {
			return false
		}
	}
	return true
}

// provide takes grants as far as allocated, and saves them.
func (m *Manager) provide(ctx context.Context, pod *v1.Pod, demands []demand) error {
	if err := m.reserve(pod, demands); err != nil {
		return err
	}
	for _, d := range demands {
		if err := m.choose(ctx, pod, d.slot); err != nil {
			return err
		}
		if err := m.allocate(ctx, pod, d.slot); err != nil {
			return err
		}
	}
	return m.save()
}

// reserve makes the grants that an admitted pod lacks. It is never refused for that.
func (m *Manager) reserve(pod *v1.Pod, demands []demand) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.placementOf(m.ledger, pod)
	for _, d := range demands {
		if _, served := p.grants[d.slot]; served {
			continue
		}
		if err := m.awaitPlugin(pod.UID, d.resource); err != nil {
			return err
		}
		if err := m.awaitAccount(pod.UID, d.resource); err != nil {
			return err
		}
		if refusal := p.serve(d, m.opts.Affinity(pod.UID, d.container).Nodes); refusal != nil {
			return m.wait(pod.UID, "%s", refusal.Message)
		}
	}
	m.ledger[pod.UID] = p.grants
	return nil
}

func (m *Manager) allocate(ctx context.Context, pod *v1.Pod, s slot) error {
	m.mu.Lock()
	g := m.ledger[pod.UID][s]
	if g.progress == allocated {
		m.mu.Unlock()
		return nil
	}
	p, err := m.pluginOf(pod.UID, s.resource)
	m.mu.Unlock()
	if err != nil {
		return err
	}

	request := &pluginapi.AllocateRequest{ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: g.devices.ids()}}}
	err = m.call(ctx, pod, p, "Allocate", allocateTimeout, func(ctx context.Context) error {
		response, err := p.client.Allocate(ctx, request)
		if err == nil {
			g.answer, err = onlyAnswer(response)
		}
		return err
	})
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	g.progress = allocated
	m.ledger.set(pod.UID, s, g)
	m.changed = true
	return nil
}

func (d devices) ids() []string { return slices.Sorted(maps.Keys(d)) }

// pluginOf returns the plugin to call. The caller holds the lock.
func (m *Manager) pluginOf(uid types.UID, resource v1.ResourceName) (*plugin, error) {
	if err := m.awaitPlugin(uid, resource); err != nil {
		return nil, err
	}
	return m.offers[resource].leader, nil
}

// A rejection is a plugin's considered answer, rather than a call that went wrong.
type rejection struct{ error }

// call makes one call to a plugin for a pod. Its error names both.
func (m *Manager) call(ctx context.Context, pod *v1.Pod, p *plugin, method string, timeout time.Duration, f func(context.Context) error) error {
	slow := time.AfterFunc(slowCall, func() {
		event.Pod(m.opts.Recorder, pod).Warningf("WaitingForDevices", "The device plugin of %s has not answered %s in %s", p.resource, method, slowCall)
	})
	defer slow.Stop()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := observe.Nested(ctx, p.operation(method), f)
	if err == nil {
		return nil
	}
	answer := status.Convert(err)
	err = fmt.Errorf("the device plugin of %s: %s: %.1000s", p.resource, method, answer.Message())
	switch answer.Code() {
	case codes.Unavailable, codes.Canceled, codes.DeadlineExceeded:
		m.mu.Lock()
		defer m.mu.Unlock()
		m.waiting.Insert(pod.UID) // It may have been restarted.
	default:
		err = rejection{err}
	}
	return &nodekit.WaitError{Reason: failedReason, Err: err}
}

// failIfNew ends a pod that a plugin has rejected, so that its controller can try another node.
func (m *Manager) failIfNew(uid types.UID, err error) {
	rejected, ok := errors.AsType[rejection](err)
	m.mu.Lock()
	p := m.pods[uid]
	m.mu.Unlock()
	if !ok || p == nil || p.restored || m.opts.EndPod == nil {
		return
	}
	m.tasks.Go(func(ctx context.Context) {
		why := nodekit.Termination{Reason: refusalReason, Message: "Pod was rejected: " + rejected.Error()}
		if err := m.opts.EndPod(ctx, uid, why); err != nil && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not end a pod that a device plugin has rejected", "podUID", uid)
		}
	})
}

// ConfigureContainer applies the plugins' answers, and calls PreStartContainer where that is wanted.
func (m *Manager) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	uid := args.Pod.UID
	var demands []demand
	err := m.ifDemanding(ctx, args.Pod, func() error {
		m.noteEnded(uid, args.Container.Name)
		if c, ok := podspec.Find(args.Pod, args.Container.Name); ok {
			demands = slices.DeleteFunc(demandsOfContainer(args.Pod, c), func(d demand) bool { return m.offers[d.resource] == nil })
		}
		return nil
	})
	if err != nil {
		return err
	}
	// An init container that was in doubt may have finished since.
	if err := m.traceDevices(ctx, uid); err != nil {
		return err
	}
	if len(demands) == 0 {
		return nil
	}
	if err := m.provide(ctx, args.Pod, demands); err != nil {
		return err
	}
	var entries []entry
	for _, d := range demands {
		g, err := m.preStart(ctx, args.Pod, d.slot)
		if err != nil {
			return err
		}
		apply(g.answer, args.Options)
		entries = append(entries, entryOf(uid, d.slot, g))
	}
	annotate(args.Options, entries)
	return nil
}

// preStart returns a grant that is ready for use. A plugin that has left is waited for only
// if it wants to be called.
func (m *Manager) preStart(ctx context.Context, pod *v1.Pod, s slot) (grant, error) {
	m.mu.Lock()
	g := m.ledger[pod.UID][s]
	if o := m.offers[s.resource]; o != nil && o.leader != nil && !o.leader.options.PreStartRequired {
		m.mu.Unlock()
		return g, nil
	}
	p, err := m.pluginOf(pod.UID, s.resource)
	m.mu.Unlock()
	if err != nil {
		return g, err
	}
	const timeout = pluginapi.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
	return g, m.call(ctx, pod, p, "PreStartContainer", timeout, func(ctx context.Context) error {
		_, err := p.client.PreStartContainer(ctx, &pluginapi.PreStartContainerRequest{DevicesIds: g.devices.ids()})
		return err
	})
}
