package allocation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// A change is a running instance that may lack its allocated resources.
type change struct {
	id        nodekit.ContainerID
	container *v1.Container
	// applied and wanted have the limits that the container borrows from its pod.
	applied, wanted v1.ResourceRequirements
	values          nodekit.CgroupValues
}

// work sorts the pod's changes by whether they can be made in place.
func (e *entry) work(pod *v1.Pod, state *nodekit.PodState) (updates, restarts []change) {
	for c := range resizable(pod) {
		own, known := e.Containers[c.Name]
		instance := state.Newest(c.Name)
		if !known || instance == nil || instance.Phase != nodekit.ContainerRunning || e.superseded(c.Name, instance.ID) {
			continue
		}
		next := change{id: instance.ID, container: c.Container, applied: e.inForce(c.Name), wanted: withPodLimits(c.Resources, pod.Spec.Resources)}
		switch {
		case slices.ContainsFunc(c.ResizePolicy, func(p v1.ContainerResizePolicy) bool {
			return p.RestartPolicy == v1.RestartContainer && differ(next.applied, next.wanted, p.ResourceName)
		}):
			restarts = append(restarts, next)
		case own.Doubtful || differAtAll(next.applied, next.wanted):
			updates = append(updates, next)
		}
	}
	return append(updates, e.ephemeralUpdates(pod, state)...), restarts
}

// ephemeralUpdates follow a resize of the pod itself, whose limits are all that those containers have.
func (e *entry) ephemeralUpdates(pod *v1.Pod, state *nodekit.PodState) (updates []change) {
	if e.AppliedPodLevel == nil {
		return nil
	}
	for c := range podspec.All(pod) {
		if instance := state.Newest(c.Name); c.Kind == podspec.Ephemeral && instance != nil && instance.Phase == nodekit.ContainerRunning {
			applied, wanted := withPodLimits(c.Resources, e.AppliedPodLevel), withPodLimits(c.Resources, pod.Spec.Resources)
			updates = append(updates, change{id: instance.ID, container: c.Container, applied: applied, wanted: wanted})
		}
	}
	return updates
}

func (e *entry) superseded(name string, id nodekit.ContainerID) bool {
	newest, ok := e.started[name]
	return ok && newest != id
}

// BeforeContainerStart implements [nodekit.BeforeStarter]. It notes the resources that
// an instance starts with.
func (m *Manager) BeforeContainerStart(ctx context.Context, args nodekit.StartArgs) error {
	if m.noteUsualStart(ctx, args) {
		return nil
	}
	defer m.lockToDecide()()
	e, c := m.pods.get(args.Pod.UID), args.Container
	if e == nil {
		return nil
	}
	next := e.clone()
	own := containerRecord{Allocated: next.Containers[c.Name].Allocated, Applied: c.Resources}
	if !next.coversPodLevel(args.Pod) { // It was granted while the instance was being made.
		own.PodLevel = cmp.Or(args.Pod.Spec.Resources, &v1.ResourceRequirements{})
	}
	next.Containers[c.Name] = own
	if err := m.commit(ctx, e, next); err != nil {
		return err
	}
	e.started[c.Name] = args.ID
	return nil
}

// noteUsualStart reports false, and does nothing, if the start changes the pod's record.
func (m *Manager) noteUsualStart(ctx context.Context, args nodekit.StartArgs) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	e, c := m.pods.get(args.Pod.UID), args.Container
	if e == nil {
		return true
	}
	if own, known := e.Containers[c.Name]; known {
		isAsRecorded := !own.Doubtful && own.PodLevel == nil && !differAtAll(own.Applied, c.Resources)
		if !isAsRecorded || !e.coversPodLevel(args.Pod) {
			return false
		}
	}
	if restartsOnResize(args.Pod) {
		m.handback.put(ctx, args.Pod.UID, e.record)
	}
	e.started[c.Name] = args.ID
	return true
}

// ResizePod implements [nodekit.Resizer]. It brings the pod's cgroup and its running
// containers to the allocated resources.
func (m *Manager) ResizePod(ctx context.Context, args nodekit.ResizeArgs) error {
	m.mu.Lock()
	e := m.pods.get(args.Pod.UID)
	if e == nil || !e.covers(args.Pod) { // There is a newer allocation, and will be another call.
		m.mu.Unlock()
		return nil
	}
	updates, _ := e.work(args.Pod, args.State)
	grants := e.grants
	m.mu.Unlock()

	err := m.apply(ctx, args, updates)

	defer m.lockToDecide()()
	if e.grants != grants || m.pods.get(args.Pod.UID) != e {
		return nil
	}
	if err == nil {
		err = m.recordApplied(ctx, e, updates)
	}
	if err != nil && ctx.Err() == nil && e.inProgress != nil {
		failed := *e.inProgress
		failed.Reason, failed.Message = v1.PodReasonError, err.Error()
		e.inProgress = &failed
	}
	return err
}

func (m *Manager) recordApplied(ctx context.Context, e *entry, updates []change) error {
	next := e.clone()
	next.Unfinished, next.AppliedPodLevel = false, nil
	for _, u := range updates {
		c := u.container
		if _, isRecorded := next.Containers[c.Name]; isRecorded && !e.superseded(c.Name, u.id) {
			next.Containers[c.Name] = containerRecord{Allocated: c.Resources, Applied: c.Resources}
		}
	}
	return m.commit(ctx, e, next)
}

// apply keeps the containers within the pod's cgroup at every step.
func (m *Manager) apply(ctx context.Context, args nodekit.ResizeArgs, updates []change) (err error) {
	for i := range updates {
		u := &updates[i]
		if u.values, err = args.Values(ctx, u.container); err != nil {
			return err
		}
		if err := m.checkUsage(args.Pod, u); err != nil {
			return err
		}
	}
	for _, name := range resizableResources {
		if m.opts.Cgroups != nil {
			if err := m.opts.Cgroups.GrowPod(ctx, args.Pod, name); err != nil {
				return err
			}
		}
		slices.SortStableFunc(updates, func(a, b change) int { return cmp.Compare(a.direction(name), b.direction(name)) })
		for _, u := range updates {
			if err := m.opts.Containers.UpdateContainer(ctx, u.id, only(name, u.values)); err != nil {
				return fmt.Errorf("resizing the %s of container %s: %w", name, u.container.Name, err)
			}
		}
		if m.opts.Cgroups != nil {
			if err := m.opts.Cgroups.ShrinkPod(ctx, args.Pod, name); err != nil {
				return err
			}
		}
	}
	if err := m.updateSandbox(ctx, args); err != nil && ctx.Err() == nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Could not tell the runtime the new size of the pod's sandbox")
	}
	return ctx.Err() // The next agent tells it, if this one was cut short.
}

// updateSandbox is best effort: the limits are in force whatever the runtime answers.
func (m *Manager) updateSandbox(ctx context.Context, args nodekit.ResizeArgs) error {
	updater, ok := m.opts.Containers.(nodekit.SandboxUpdater)
	sandbox := args.State.ReadySandbox()
	if !ok || sandbox == nil || args.SandboxOptions == nil {
		return nil
	}
	options, err := args.SandboxOptions(ctx)
	if err != nil {
		return err
	}
	return updater.UpdateSandbox(ctx, sandbox.ID, options)
}

// direction is negative if the change lowers the resource, and positive if it raises it.
func (c change) direction(name v1.ResourceName) int {
	limit := func(r v1.ResourceRequirements) int64 { return cmp.Or(amountOf(r.Limits, name), math.MaxInt64) }
	to := c.wanted
	return cmp.Or(cmp.Compare(limit(to), limit(c.applied)), cmp.Compare(amountOf(to.Requests, name), amountOf(c.applied.Requests, name)))
}

// checkUsage refuses a memory limit that would have the kernel kill the container.
func (m *Manager) checkUsage(pod *v1.Pod, u *change) error {
	applied := podspec.Limits(pod, &v1.Container{Name: u.container.Name, Resources: u.applied})
	limit, before := u.values.MemoryLimit, amountOf(applied, v1.ResourceMemory)
	if m.opts.Cgroups == nil || limit == 0 {
		return nil
	}
	// A limit that seems not to fall may yet replace a higher one, of a resize that was
	// given up half way. Usage that merely reaches it is no sign of that.
	lowered := before == 0 || limit < before
	usage, err := m.opts.Cgroups.ContainerMemoryUsage(pod, u.id)
	leavesNoRoom := lowered && usage == limit
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err == nil && (usage > limit || leavesNoRoom):
		// The usage is left out, or every retry would change the status.
		return fmt.Errorf("cannot decrease memory limits: attempting to set container %q memory limit (%d) below current usage", u.container.Name, limit)
	default:
		return err
	}
}

// only keeps one resource's values. CPU sets stay out: they are their policy's to move.
func only(name v1.ResourceName, values nodekit.CgroupValues) nodekit.CgroupValues {
	if name == v1.ResourceCPU {
		return nodekit.CgroupValues{CPUShares: values.CPUShares, CPUQuota: values.CPUQuota, CPUPeriod: values.CPUPeriod}
	}
	return nodekit.CgroupValues{MemoryLimit: values.MemoryLimit, MemorySwapLimit: values.MemorySwapLimit, Unified: values.Unified}
}
