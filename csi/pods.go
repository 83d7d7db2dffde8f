package csi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/podspec"
)

// How long a pod waits in silence. After that it is told what for.
const (
	// driverWait lets drivers register with an agent that has just started.
	driverWait = 3 * time.Second
	callWait   = 15 * time.Second
	attachWait = time.Minute
)

// Publish makes a volume available to a pod. Bound is the PersistentVolume of its claim,
// or nil if it has none. Call it again before each start of a container: that costs a look
// at the mount, and restores one that has been lost.
//
// It waits for the result, but returns an error as soon as a step has failed or is taking
// long. The work goes on all the same, until [Manager.UnpublishPod], and a later call picks it up.
func (m *Manager) Publish(ctx context.Context, pod *v1.Pod, volume *v1.Volume, bound *v1.PersistentVolume) (nodekit.PublishedVolume, error) {
	if err := m.awaitLoaded(ctx); err != nil {
		return nodekit.PublishedVolume{}, err
	}
	s, err := m.newSource(ctx, pod, volume, bound)
	if err != nil {
		return nodekit.PublishedVolume{}, err
	}
	if err := m.identifyRivals(ctx, s); err != nil {
		return nodekit.PublishedVolume{}, err
	}
	p, err := m.want(s, volume.Name)
	if err != nil {
		return nodekit.PublishedVolume{}, err
	}
	m.doubtIfLost(p)
	if err := m.await(ctx, p, p.isUsable); err != nil {
		return nodekit.PublishedVolume{}, err
	}

	published := nodekit.PublishedVolume{Name: s.name, Path: m.paths.inPod(p.location), ReadOnly: s.readOnly}
	if s.isBlock() || s.readOnly {
		return published, nil
	}
	var label string
	m.change(func() { label = p.volume.label })
	published.SELinuxRelabel = label == "" && m.selinux.canRelabel(published.Path)
	return published, m.applyFSGroup(ctx, p, s)
}

func (m *Manager) awaitLoaded(ctx context.Context) error {
	select {
	case <-m.loaded:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// want records that a pod needs a volume, which its spec calls specName.
func (m *Manager) want(s *source, specName string) (*publication, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	at := location{s.pod.UID, s.name, s.isBlock()}
	p := m.pods[at.pod][at.name]
	switch {
	case p == nil && m.unidentified[at]:
		p = m.inherit(at, s.volumeKey, "")
	case p == nil:
		p = m.addPublication(at, m.volumeOf(s.volumeKey))
		// While the node was out of touch, the volume may have been taken from it by force.
		p.volume.attached = false
	case p.volume.volumeKey != s.volumeKey:
		return nil, fmt.Errorf("the pod has volume %s under the name %q already", p.volume.uniqueName(), s.name)
	case p.intent == unwanted:
		return nil, errors.New("the volume is being unpublished")
	}

	if !slices.Contains(p.specNames, specName) {
		p.specNames = append(p.specNames, specName)
	}
	old := p.source
	p.intent, p.source = wanted, s
	if old == nil || old.version != s.version {
		p.volume.retryNow()
		m.replan(p.volume)
	}
	return p, nil
}

// addPublication gives a volume to a pod. The caller holds the lock.
func (m *Manager) addPublication(at location, v *volume) *publication {
	p := &publication{location: at, volume: v, published: undone}
	v.publications = append(v.publications, p)
	v.name = at.name
	if m.pods[at.pod] == nil {
		m.pods[at.pod] = map[string]*publication{}
	}
	m.pods[at.pod][at.name] = p
	return p
}

// doubtIfLost has a volume staged and published again if its mount has gone or broken, as
// when somebody has unmounted it, or its FUSE server has died.
func (m *Manager) doubtIfLost(p *publication) {
	var was presence
	m.change(func() {
		if p.published == done {
			was = p.found
		}
	})
	if was.persistsAt(m.paths.inPod(p.location)) {
		return
	}
	m.change(func() {
		if p.published != done {
			return
		}
		p.published = uncertain
		p.survived, p.owned = false, false
		if p.volume.staged == done {
			p.volume.staged = uncertain
		}
		m.replan(p.volume)
	})
}

// await waits until reached, which it calls under the lock, reports true. It gives up when
// what the publication needs has failed or takes long.
func (m *Manager) await(ctx context.Context, p *publication, reached func() bool) error {
	began := time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	for !reached() {
		silence, why := m.obstacle(p)
		if time.Since(began) >= silence {
			p.wakesPod = true
			return why
		}
		changed := p.volume.changed
		m.mu.Unlock()
		sleep(ctx, changed, began.Add(silence))
		m.mu.Lock()
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

// obstacle says what a publication waits for, and for how long that is no news. The
// caller holds the lock.
func (m *Manager) obstacle(p *publication) (silence time.Duration, why error) {
	v := p.volume
	driver := m.sessionWith(v.driver)
	next := action{unpublish, p}
	if p.intent == wanted {
		next = v.nextFor(p, driver.offer())
	}
	switch last := v.failureOf(next); {
	case driver.absence != nil && next.step == unpublish:
		return driverWait, fmt.Errorf("%s can't be called: %w", unpublish, driver.absence)
	case driver.absence != nil:
		return driverWait, fmt.Errorf("%s can't be called: %w", publish, driver.absence)
	case last.step == next.step && next.step != expand:
		return 0, last.err
	case next.step == awaitTurn && p.source.exclusive:
		return driverWait, errors.New("volume uses the ReadWriteOncePod access mode and is already in use by another pod")
	case next.step == awaitTurn:
		return driverWait, errors.New("another pod has the volume mounted with a different SELinux context")
	case v.running.step == attach:
		return attachWait, fmt.Errorf("volume %s has not been attached to the node yet", v.uniqueName())
	case v.running.step != nothing:
		return callWait, fmt.Errorf("%s of CSI driver %s has not answered yet", v.running.step, v.driver)
	default:
		return callWait, fmt.Errorf("the CSIDriver object of %s has not been read yet", v.driver)
	}
}

// applyFSGroup gives the files to the pod's group, once. A large volume takes long, so
// this is on the pod's goroutine and not the volume's.
func (m *Manager) applyFSGroup(ctx context.Context, p *publication, s *source) error {
	var needed bool
	m.change(func() {
		// The modes that a running pod has given its files must outlast a restart of the agent.
		appliedEarlier := p.survived && hasStarted(s.pod)
		needed = !p.owned && !appliedEarlier && m.sessionWith(s.driver).leavesFSGroupToNode(s)
	})
	if needed {
		if err := fsgroup.Apply(ctx, m.paths.inPod(p.location), s.pod); err != nil {
			return err
		}
	}
	m.change(func() { p.owned = true })
	return nil
}

func hasStarted(pod *v1.Pod) bool {
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	return slices.ContainsFunc(statuses, func(s v1.ContainerStatus) bool { return s.ContainerID != "" })
}

// mountsVolume reports whether a container has the named volume of its pod as a file system.
func mountsVolume(c podspec.Container, name string) bool {
	return slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.Name == name })
}

// AwaitUnstaged waits until each volume that no pod uses has been unstaged, or ctx ends.
// It is for a node that is about to stop its drivers, or to go down. It does not wait for a
// driver that is away.
func (m *Manager) AwaitUnstaged(ctx context.Context) error {
	for {
		unused, changed := m.anyUnused()
		if unused == nil {
			return nil
		}
		if sleep(ctx, changed, time.Time{}); ctx.Err() != nil {
			return fmt.Errorf("volume %s has not been unstaged: %w", unused.uniqueName(), ctx.Err())
		}
	}
}

// anyUnused returns a volume without pods and a channel that is closed when it changes, or nil.
func (m *Manager) anyUnused() (*volume, <-chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range m.volumes {
		if len(v.publications) == 0 && m.sessionWith(v.driver).absence == nil {
			return v, v.changed
		}
	}
	return nil, nil
}

// Refresh has a pod's volumes checked for growth, and published again if their drivers ask
// for that, ahead of the period. Call it when the pod changes: users touch a pod to that end.
func (m *Manager) Refresh(pod types.UID) {
	// A pod that keeps changing must not keep its driver busy.
	soon := time.Now().Add(time.Second)
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.pods[pod] {
		if p.isUsable() {
			p.republishAt = earlier(p.republishAt, soon)
			p.volume.expandAt = earlier(p.volume.expandAt, soon)
			m.replan(p.volume)
		}
	}
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

// UnpublishPod takes all volumes from a pod, which the manager need not know. It does not
// wait for them to be unstaged. Like [Manager.Publish], it may return an error while the
// work goes on. Whatever the caller has mounted from the volumes must be gone first.
func (m *Manager) UnpublishPod(ctx context.Context, pod types.UID) error {
	if err := m.awaitLoaded(ctx); err != nil {
		return err
	}
	failure := m.identifyPod(ctx, pod)
	var publications []*publication
	m.change(func() {
		publications = slices.Collect(maps.Values(m.pods[pod]))
		for _, p := range publications {
			if p.intent != unwanted {
				p.intent = unwanted
				m.replan(p.volume)
			}
		}
	})
	for _, p := range publications {
		op := nodekit.Operation{Kind: nodekit.OperationVolume, Name: "AwaitTearDown", Subject: p.name}
		err := observe.Nested(ctx, op, func(ctx context.Context) error {
			return m.await(ctx, p, func() bool { return p.published == undone })
		})
		if err != nil {
			return errors.Join(failure, fmt.Errorf("UnmountVolume.TearDown failed for volume %q : %w", p.name, err))
		}
	}
	return failure
}
