package source

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/podstatus"
	"github.com/nodekit/nodekit/pod/store"
)

const (
	firstMirrorRetry = 500 * time.Millisecond
	// maxMirrorRetry applies when the API server answers; in an outage,
	// maxReconnectDelay does.
	maxMirrorRetry = 30 * time.Second
)

// mirrors keeps one mirror pod for each static pod of the store. What exists is
// learnt from the watch alone, so the answer to a call can't undo a later event.
type mirrors struct {
	store    *store.Store
	client   Client
	nodeName string
	changed  chan struct{}

	mu     sync.Mutex
	listed bool
	slots  map[types.NamespacedName]*slot
}

// slot is one pod name, which the API server lets one mirror have at a time.
type slot struct {
	// static is the oldest life of that name, for a successor has to wait for it.
	static *nodekit.PodSnapshot
	mirror *v1.Pod
	// The mirror boundUID serves boundLife and no other, even of the same UID.
	boundUID  types.UID
	boundLife uint64

	// A call is repeated, ever more slowly, until the watch shows its effect.
	lastCall    mirrorCall
	lastFailure string
	delay       time.Duration
	retryAt     time.Time
}

// mirrorCall either creates a mirror for a life or deletes a mirror.
type mirrorCall struct {
	createFor uint64
	deleteUID types.UID
}

func newMirrors(store *store.Store, client Client, nodeName string) *mirrors {
	return &mirrors{
		store: store, client: client, nodeName: nodeName,
		changed: make(chan struct{}, 1), slots: map[types.NamespacedName]*slot{},
	}
}

func (m *mirrors) wake() {
	background.Notify(m.changed)
}

func (m *mirrors) slot(name types.NamespacedName) *slot {
	if m.slots[name] == nil {
		m.slots[name] = &slot{}
	}
	return m.slots[name]
}

// observe records the mirror that the API server has under a name, or nil.
func (m *mirrors) observe(name types.NamespacedName, mirror *v1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.slot(name)
	if s.mirror == nil || mirror == nil {
		s.lastCall = mirrorCall{}
	}
	s.mirror = mirror
	m.wake()
}

// markListed records that every existing mirror has been observed.
func (m *mirrors) markListed() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listed = true
	m.wake()
}

// link pairs static pods with mirrors, and tells the store.
func (m *mirrors) link() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.slots {
		s.static = nil
	}
	for snapshot := range m.store.All() {
		if snapshot.Source == nodekit.SourceAPI {
			continue
		}
		if s := m.slot(nameOf(snapshot.Pod)); s.static == nil || snapshot.Life < s.static.Life {
			s.static = snapshot
		}
	}
	for name, s := range m.slots {
		switch {
		case s.matches():
			s.boundUID, s.boundLife = s.mirror.UID, s.static.Life
			m.store.SetMirror(s.static.Pod.UID, s.mirror)
		case s.static != nil:
			m.store.SetMirror(s.static.Pod.UID, nil)
		case s.mirror == nil:
			delete(m.slots, name)
		}
	}
}

// matches reports whether the slot has a mirror that can show its static pod.
func (s *slot) matches() bool {
	if s.static == nil || s.mirror == nil {
		return false
	}
	// A mirror can't come back from the end, so it is of no use to a pod that has.
	revived := s.static.Status != nil && podstatus.Terminal(&s.mirror.Status) && !podstatus.Terminal(s.static.Status)
	return !revived && s.mirror.DeletionTimestamp == nil &&
		s.mirror.Annotations[v1.MirrorPodAnnotationKey] == string(s.static.Pod.UID) &&
		(s.boundUID != s.mirror.UID || s.boundLife == s.static.Life)
}

// needs returns the call that would put the slot right, or the zero call.
func (s *slot) needs(allSynced bool) mirrorCall {
	switch {
	case s.mirror == nil && s.static != nil && !s.static.Removed:
		return mirrorCall{createFor: s.static.Life}
	case s.mirror != nil && !s.matches() && (s.static != nil || allSynced):
		return mirrorCall{deleteUID: s.mirror.UID}
	default:
		return mirrorCall{}
	}
}

func (m *mirrors) run(ctx context.Context) {
	isMirrored := func(s *nodekit.PodSnapshot) bool { return s != nil && s.Source != nodekit.SourceAPI }
	defer m.store.Subscribe(func(old, current *nodekit.PodSnapshot) {
		if isMirrored(old) || isMirrored(current) {
			m.wake()
		}
	})()
	syncing := m.store.AllSynced()
	for ctx.Err() == nil {
		m.link()
		var retry <-chan time.Time
		if name, at, ok := m.next(syncing == nil); ok {
			if time.Until(at) <= 0 {
				m.mend(ctx, name)
				continue
			}
			retry = time.After(time.Until(at))
		}
		select {
		case <-ctx.Done():
		case <-m.changed:
		case <-retry:
		case <-syncing:
			syncing = nil
		}
	}
}

// next returns the slot whose call is due first.
func (m *mirrors) next(allSynced bool) (first types.NamespacedName, at time.Time, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.listed {
		return first, at, false
	}
	for name, s := range m.slots {
		call := s.needs(allSynced)
		if call != s.lastCall {
			s.lastCall, s.lastFailure, s.delay, s.retryAt = call, "", 0, time.Time{}
		}
		if call != (mirrorCall{}) && (!ok || s.retryAt.Before(at)) {
			first, at, ok = name, s.retryAt, true
		}
	}
	return first, at, ok
}

// mend makes the call that next chose for a slot, unless it has been overtaken.
func (m *mirrors) mend(ctx context.Context, name types.NamespacedName) {
	m.mu.Lock()
	s := m.slot(name)
	call, static := s.lastCall, s.static
	m.mu.Unlock()

	callCtx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	var created types.UID
	var err error
	switch {
	case call.deleteUID != "":
		err = m.delete(callCtx, name, call.deleteUID)
	case static != nil && static.Life == call.createFor:
		created, err = m.create(callCtx, static.Pod)
	default:
		return
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if created != "" {
		s.boundUID, s.boundLife = created, call.createFor
	}
	limit := maxReconnectDelay
	if err == nil || apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsAlreadyExists(err) {
		limit = maxMirrorRetry
	}
	s.delay = backoff.Policy{Initial: firstMirrorRetry, Max: limit}.Next(s.delay)
	s.retryAt = time.Now().Add(backoff.Jitter(s.delay))

	// Neither a Node that is yet to be registered nor a watch that lags behind the
	// first call is worth an error, unless it lasts.
	routine := (apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)) && s.delay < maxReconnectDelay
	if err != nil && !routine && ctx.Err() == nil && err.Error() != s.lastFailure {
		s.lastFailure = err.Error()
		logr.FromContextOrDiscard(ctx).Error(err, "Can't mirror a static pod; will keep trying", "pod", name)
	}
}

func (m *mirrors) create(ctx context.Context, static *v1.Pod) (types.UID, error) {
	node, err := m.client.Nodes().Get(ctx, m.nodeName, metav1.GetOptions{})
	if err != nil {
		return "", fmt.Errorf("get the Node that is to own the mirror: %w", err)
	}
	annotations := map[string]string{}
	maps.Copy(annotations, static.Annotations)
	annotations[v1.MirrorPodAnnotationKey] = string(static.UID)
	mirror, err := m.client.Pods(static.Namespace).Create(ctx, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: static.Namespace, Name: static.Name, Labels: static.Labels, Annotations: annotations,
			OwnerReferences: []metav1.OwnerReference{
				{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)},
			},
		},
		Spec: static.Spec,
	}, metav1.CreateOptions{})
	if err != nil {
		return "", fmt.Errorf("create the mirror: %w", err)
	}
	return mirror.UID, nil
}

func (m *mirrors) delete(ctx context.Context, name types.NamespacedName, uid types.UID) error {
	err := m.client.Pods(name.Namespace).Delete(ctx, name.Name, metav1.DeleteOptions{
		GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &uid},
	})
	if err != nil && !apicall.IsAbsent(err) && !apierrors.IsConflict(err) {
		return fmt.Errorf("delete the old mirror: %w", err)
	}
	return nil
}
