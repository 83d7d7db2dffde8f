package testbed

import (
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Wait returns the first version of the pod, from the present one on, for which the condition holds.
// What completes the phrase "waiting for the pod to be".
func (p *Pod) Wait(t TB, what string, holds func(*v1.Pod) bool) *v1.Pod {
	t.Helper()
	return p.await(t, what, p.present(t), func(v version) bool { return !v.gone && holds(v.pod) })
}

// WaitSeen is [Pod.Wait] over the pod's whole history, for states that may have passed already.
func (p *Pod) WaitSeen(t TB, what string, holds func(*v1.Pod) bool) *v1.Pod {
	t.Helper()
	return p.await(t, what, 0, func(v version) bool { return holds(v.pod) })
}

// WaitContainer is [Pod.Wait] for the status of one container, of whatever kind.
func (p *Pod) WaitContainer(t TB, name, what string, holds func(v1.ContainerStatus) bool) v1.ContainerStatus {
	t.Helper()
	return ContainerStatus(p.Wait(t, fmt.Sprintf("with container %s %s", name, what), func(pod *v1.Pod) bool {
		status := ContainerStatus(pod, name)
		return status.Name == name && holds(status)
	}), name)
}

// WaitReady waits until the pod is Ready.
func (p *Pod) WaitReady(t TB) *v1.Pod {
	t.Helper()
	return p.waitUnlessEnded(t, "Ready", IsReady)
}

// WaitPhase waits until the pod is in the given phase.
func (p *Pod) WaitPhase(t TB, phase v1.PodPhase) *v1.Pod {
	t.Helper()
	return p.waitUnlessEnded(t, string(phase), func(pod *v1.Pod) bool { return pod.Status.Phase == phase })
}

func (p *Pod) waitUnlessEnded(t TB, what string, holds func(*v1.Pod) bool) *v1.Pod {
	t.Helper()
	pod := p.Wait(t, what, func(pod *v1.Pod) bool {
		return holds(pod) || p.UID != "" && (pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed)
	})
	if !holds(pod) {
		t.Fatalf("%s will never be %s: it is %s", p, what, Summary(pod))
	}
	return pod
}

// WaitGone waits until the object has been removed, and returns its last version.
func (p *Pod) WaitGone(t TB) *v1.Pod {
	t.Helper()
	return p.await(t, "gone", p.present(t), func(v version) bool { return v.gone })
}

// History returns every version of the pod up to the present, oldest first. Only while the API server
// is down can one be missed.
func (p *Pod) History(t TB) []*v1.Pod {
	t.Helper()
	p.present(t)
	versions, _ := p.recorder.since(0)
	pods := make([]*v1.Pod, len(versions))
	for i, v := range versions {
		pods[i] = v.pod.DeepCopy()
	}
	return pods
}

// present lets the watch catch up with the API server, and returns the index of the version that was
// current at the call. Without it, a wait could be satisfied by what the test has just changed.
func (p *Pod) present(t TB) (index int) {
	t.Helper()
	var now *v1.Pod
	var versions []version
	Eventually(t, "the API server", func(ctx context.Context) (err error) {
		// Before the read, because the watch may be past the answer by the time that it arrives.
		versions, _ = p.recorder.since(0)
		now, err = p.api().Get(ctx, p.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && p.UID != "" && now.UID != p.UID {
			now, err = nil, nil
		}
		return err
	})
	index = max(0, len(versions)-1)
	if now == nil && len(versions) == 0 {
		return 0
	}
	index--
	p.await(t, "seen by the watch", index+1, func(v version) bool {
		index++
		if now == nil {
			return v.gone
		}
		return !isOlder(v.pod, now)
	})
	return index
}

// await returns a copy of the first version from the given index on that satisfies done.
func (p *Pod) await(t TB, what string, from int, done func(version) bool) *v1.Pod {
	t.Helper()
	timeout := time.After(patience())
	for {
		versions, changed := p.recorder.since(from)
		from += len(versions)
		for _, v := range versions {
			if v.pod = v.pod.DeepCopy(); done(v) {
				return v.pod
			}
			if v.gone && p.UID != "" {
				t.Fatalf("%s will never be %s: it has been deleted", p, what)
			}
		}
		select {
		case <-changed:
		case <-time.After(time.Second):
			if err := p.agent().crashed(); err != nil {
				t.Fatalf("waiting for %s to be %s: %v", p, what, err)
			}
		case <-timeout:
			t.Fatalf("gave up waiting for %s to be %s after %v", p, what, patience())
		}
	}
}
