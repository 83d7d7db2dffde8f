package shutdown

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

const (
	// syncShare is the part of the time, as one in so many, for which an agent that has just
	// started waits to learn of its pods. Its API server may be away for good.
	syncShare = 4
	// flushTimeout keeps an API server that is away from using up a long period.
	flushTimeout = 10 * time.Second
	// endRetry paces the attempts to end a pod that the agent has not taken up yet.
	endRetry = 50 * time.Millisecond
)

// stopGroups gives each group its turn, and returns what was left undone.
func (m *Manager) stopGroups(ctx context.Context, a *attempt) error {
	began := time.Now()
	defer m.record(ctx, began)
	ctx, cancel := context.WithTimeout(ctx, max(m.schedule.total(), time.Second))
	defer cancel()

	deadline, _ := ctx.Deadline()
	var undone []error
	select {
	case <-m.pods.AllSynced():
	case <-time.After(time.Until(deadline) / syncShare):
		undone = append(undone, errors.New("pods may have been missed, since a source of them had not answered"))
	case <-ctx.Done():
	}
	groups := m.schedule.within(time.Until(deadline))

	told := sets.New[types.UID]()
	for turn, group := range groups {
		if errors.Is(ctx.Err(), context.Canceled) || a.resumed.Err() != nil {
			return context.Canceled
		}
		// A pod of an earlier group may have turned up late.
		var pods []*v1.Pod
		for snapshot := range m.pods.All() {
			pod := snapshot.Pod
			if told.Has(pod.UID) || groups.turnOf(pod) > turn {
				continue
			}
			told.Insert(pod.UID)
			pods = append(pods, pod)
			if comesBack(snapshot) {
				a.toRenew.Insert(pod.UID)
			}
		}

		end := time.Now().Add(group.Period)
		if isLast := turn == len(groups)-1; isLast {
			end = deadline // What the others have not used is there for volumes and statuses.
		} else if len(pods) == 0 {
			continue
		}
		if err := m.stopGroup(ctx, pods, group.grace(), end); err != nil {
			undone = append(undone, fmt.Errorf("priority %d: %w", group.Priority, err))
		}
	}
	return errors.Join(undone...)
}

// comesBack reports whether a pod that is ended now must start again if the machine stays up.
func comesBack(s *nodekit.PodSnapshot) bool {
	hasEnded := s.Status != nil && (s.Status.Phase == v1.PodSucceeded || s.Status.Phase == v1.PodFailed)
	return nodekit.IsStatic(s.Pod) && s.Pod.Spec.RestartPolicy != v1.RestartPolicyNever && !hasEnded
}

func (m *Manager) stopGroup(ctx context.Context, pods []*v1.Pod, grace time.Duration, end time.Time) error {
	ctx, cancel := context.WithDeadline(ctx, end)
	defer cancel()
	if left := m.endPods(ctx, pods, grace); len(left) > 0 {
		return fmt.Errorf("these pods had not ended in time: %s", strings.Join(left, ", "))
	}

	m.mu.Lock()
	waits := slices.Clone(m.waits)
	m.mu.Unlock()
	for _, wait := range waits {
		if err := wait(ctx); err != nil {
			return err
		}
	}

	if m.opts.Flush == nil {
		return nil
	}
	ctx, cancel = context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	if err := m.opts.Flush(ctx); err != nil {
		return fmt.Errorf("writing statuses: %w", err)
	}
	return nil
}

// endPods ends pods side by side. It returns, sorted, the names of those that have not been
// cleaned up when ctx ends.
func (m *Manager) endPods(ctx context.Context, pods []*v1.Pod, grace time.Duration) (left []string) {
	termination := nodekit.Termination{
		Reason:     "Terminated",
		Message:    "Pod was terminated in response to imminent node shutdown.",
		Grace:      grace,
		Disruption: true,
	}
	var ending sync.WaitGroup
	var mu sync.Mutex
	for _, pod := range pods {
		ending.Go(func() {
			if m.endPod(ctx, pod.UID, termination) != nil {
				mu.Lock()
				defer mu.Unlock()
				left = append(left, pod.Namespace+"/"+pod.Name)
			}
		})
	}
	ending.Wait()
	slices.Sort(left)
	return left
}

func (m *Manager) endPod(ctx context.Context, uid types.UID, t nodekit.Termination) error {
	for m.control.EndPod(ctx, uid, t) != nil {
		select {
		case <-time.After(endRetry):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
