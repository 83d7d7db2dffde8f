package shutdown

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// node is a manager whose pods take a set time to stop. It keeps a journal of what is done when.
type node struct {
	*testing.T
	*Manager
	pods  *store.Store
	began time.Time

	mu      sync.Mutex
	journal []string
	// takes is how long each pod needs to stop. One that is missing has no worker yet.
	takes map[types.UID]time.Duration
}

func onNode(t *testing.T, opts Options, test func(n *node)) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{T: t, pods: store.New(), began: time.Now(), takes: map[types.UID]time.Duration{}}
		if opts.Flush == nil {
			opts.Flush = func(context.Context) error { n.note("flush"); return nil }
		}
		var err error
		n.Manager, err = New("node", n.pods, n, opts)
		check.Must(t, err)
		test(n)
	})
}

func (n *node) note(format string, args ...any) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.journal = append(n.journal, fmt.Sprintf("%v: ", time.Since(n.began))+fmt.Sprintf(format, args...))
}

// want takes the journal's entries. Those of one instant may be in any order.
func (n *node) want(entries ...string) {
	n.Helper()
	synctest.Wait()
	n.mu.Lock()
	defer n.mu.Unlock()
	check.Equal(n, "the journal", slices.Sorted(slices.Values(n.journal)), slices.Sorted(slices.Values(entries)))
	n.journal = nil
}

func newPod(name string, priority int32) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name)},
		Spec:       v1.PodSpec{Priority: &priority, RestartPolicy: v1.RestartPolicyAlways},
	}
}

func (n *node) run(source nodekit.PodSource, pod *v1.Pod, takes time.Duration) {
	n.mu.Lock()
	n.takes[pod.UID] = takes
	n.mu.Unlock()
	n.pods.Put(source, pod)
}

func (n *node) EndPod(ctx context.Context, uid types.UID, t nodekit.Termination) error {
	n.mu.Lock()
	takes, managed := n.takes[uid]
	n.mu.Unlock()
	if !managed {
		return errors.New("no worker")
	}
	n.note("end %s in %v", uid, t.Grace)
	select {
	case <-time.After(takes):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (n *node) WakeAll() { n.note("wake") }

func (n *node) isReady() bool {
	object := new(v1.Node)
	n.AmendNode(object)
	return len(object.Status.Conditions) == 0
}

func TestGroupsStopInOrder(t *testing.T) {
	groups := []Group{{1000, 10 * time.Second}, {0, time.Minute}, {500, time.Hour}, {nodeCriticalPriority, 5 * time.Second}}
	onNode(t, Options{Groups: groups}, func(n *node) {
		n.WaitFor(func(context.Context) error { time.Sleep(time.Second); return nil })
		n.run(nodekit.SourceAPI, newPod("below", -5), 4*time.Second)
		n.run(nodekit.SourceAPI, newPod("plain", 499), 2*time.Second)
		n.run(nodekit.SourceAPI, newPod("high", CriticalPriority), 2*time.Second)
		etcd := newPod("etcd", 0)
		etcd.Spec.Priority, etcd.Spec.PriorityClassName = nil, "system-node-critical"
		n.run(nodekit.SourceFile, etcd, time.Second)

		check.Must(n, n.ShutDown(n.Context()))
		n.want("0s: end below in 57s", "0s: end plain in 57s", "5s: flush",
			"5s: end high in 7s", "8s: flush",
			"8s: end etcd in 2.5s", "10s: flush")
	})
}

func TestNothingHoldsAGroupPastItsPeriod(t *testing.T) {
	hang := func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
	for name, c := range map[string]struct {
		takes        time.Duration
		wait, flush  func(context.Context) error
		next, blames string
	}{
		"a pod":          {takes: time.Hour, next: "20s", blames: "priority 0: these pods had not ended in time: ns/slow"},
		"a volume":       {wait: hang, next: "20s", blames: "priority 0: context deadline exceeded"},
		"the API server": {flush: hang, next: "10s", blames: "priority 0: writing statuses"},
	} {
		t.Run(name, func(t *testing.T) {
			onNode(t, Options{Flush: c.flush}, func(n *node) {
				if c.wait != nil {
					n.WaitFor(c.wait)
				}
				n.run(nodekit.SourceAPI, newPod("slow", 0), c.takes)
				n.run(nodekit.SourceAPI, newPod("critical", CriticalPriority), 0)
				check.Contains(n, "the error", fmt.Sprint(n.ShutDown(n.Context())), c.blames)
				check.Contains(n, "the journal", strings.Join(n.journal, "\n"), c.next+": end critical in 7s")
				if took := time.Since(n.began); took > 30*time.Second {
					n.Errorf("the shutdown took %v", took)
				}
			})
		})
	}
}

func TestPeriodsFitTheDeadline(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		n.run(nodekit.SourceAPI, newPod("plain", 0), time.Hour)
		n.run(nodekit.SourceAPI, newPod("critical", CriticalPriority), time.Second)
		ctx, cancel := context.WithTimeout(n.Context(), 15*time.Second)
		defer cancel()
		check.Contains(n, "the error", fmt.Sprint(n.ShutDown(ctx)), "ns/plain")
		n.want("0s: end plain in 7s", "10s: end critical in 2.5s", "11s: flush")
	})
}

func TestLastGroupGetsWhatOthersLeft(t *testing.T) {
	onNode(t, Options{Groups: []Group{{0, 30 * time.Second}, {CriticalPriority, 0}}}, func(n *node) {
		n.run(nodekit.SourceAPI, newPod("critical", CriticalPriority), 2*time.Second)
		check.Must(n, n.ShutDown(n.Context()))
		n.want("0s: end critical in 0s", "2s: flush")
	})
}

func TestPodsThatTheAgentHasNotTakenUpAreEndedToo(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		n.pods.Put(nodekit.SourceAPI, newPod("found", 0))
		time.AfterFunc(time.Second-1, func() {
			n.run(nodekit.SourceAPI, newPod("found", 0), time.Second)
			n.run(nodekit.SourceAPI, newPod("late", 0), 0)
		})
		check.Must(n, n.ShutDown(n.Context()))
		n.want("1s: end found in 17s", "2s: flush", "2s: end late in 7s", "2s: flush")
	})
}

func TestAgentThatHasJustStartedWaitsToLearnOfItsPods(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		n.pods = store.New(nodekit.SourceAPI, nodekit.SourceFile)
		n.Manager.pods = n.pods
		time.AfterFunc(6*time.Second, func() { n.run(nodekit.SourceFile, newPod("slow to come", 0), 0) })
		check.Contains(n, "the error", fmt.Sprint(n.ShutDown(n.Context())), "pods may have been missed")
		n.want("7.5s: end slow to come in 12s", "7.5s: flush", "7.5s: flush")
	})
}

func TestNodeIsClosedUntilResume(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		job := newPod("static-job", 0)
		job.Spec.RestartPolicy = v1.RestartPolicyNever
		n.run(nodekit.SourceFile, job, 0)
		retrying := newPod("static", 0)
		retrying.Spec.RestartPolicy = v1.RestartPolicyOnFailure
		n.run(nodekit.SourceFile, retrying, 0)
		n.run(nodekit.SourceAPI, newPod("slow", 0), time.Hour)
		n.run(nodekit.SourceFile, newPod("critical", CriticalPriority), 0)
		admit := func(uid types.UID) error {
			return n.AdmitPod(n.Context(), nodekit.AdmitArgs{Pod: n.pods.Get(uid).Pod})
		}
		check.Must(n, errors.Join(admit("slow"), n.PreparePod(n.Context(), nodekit.PodArgs{})))
		check.Equal(n, "ready before", n.isReady(), true)

		result := make(chan error)
		go func() { result <- n.ShutDown(n.Context()) }()
		n.want("0s: end static-job in 17s", "0s: end static in 17s", "0s: end slow in 17s")
		check.Equal(n, "ready meanwhile", n.isReady(), false)
		if refusal, ok := errors.AsType[*nodekit.RefusalError](admit("slow")); !ok || refusal.Reason != "NodeShutdown" {
			n.Errorf("a new pod gets %v", admit("slow"))
		}
		for _, err := range []error{admit("static"), n.PreparePod(n.Context(), nodekit.PodArgs{})} {
			if _, waits := errors.AsType[*nodekit.WaitError](err); !waits {
				n.Errorf("a pod that should wait gets %v", err)
			}
		}

		time.Sleep(time.Second)
		n.Resume()
		if err := <-result; !errors.Is(err, ErrResumed) {
			n.Errorf("ShutDown returned %v", err)
		}
		n.want("1s: wake")
		check.Equal(n, "ready after", n.isReady(), true)
		check.Must(n, admit("slow"))
		var renewed []string
		for snapshot := range n.pods.All() {
			if snapshot.Removed {
				renewed = append(renewed, snapshot.Pod.Name)
			}
		}
		check.Equal(n, "pods that get a new life", renewed, []string{"static"})
	})
}

func TestDrainWaitsForAShutdown(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		n.Drain(n.Context())
		n.run(nodekit.SourceAPI, newPod("plain", 0), 5*time.Second)
		announced := n.begin(n.Context())
		time.AfterFunc(time.Second, func() { _ = n.carryOut(n.Context(), announced) })
		n.Drain(n.Context())
		check.Equal(n, "the wait", time.Since(n.began), 6*time.Second)
	})
}

func TestTimesOutliveTheAgent(t *testing.T) {
	root := t.TempDir()
	scrape := func(n *node) (values []float64) {
		registry := prometheus.NewRegistry()
		registry.MustRegister(n.Manager)
		families, err := registry.Gather()
		check.Must(n, err)
		for _, family := range families { // end, then start
			values = append(values, family.Metric[0].Gauge.GetValue()-float64(n.began.Unix()))
		}
		return values
	}
	onNode(t, Options{RootDir: root}, func(n *node) {
		check.Equal(n, "before any shutdown", scrape(n), nil)
		n.run(nodekit.SourceAPI, newPod("plain", 0), 5*time.Second)
		check.Must(n, n.ShutDown(n.Context()))
	})
	onNode(t, Options{RootDir: root}, func(n *node) {
		check.Equal(n, "the next agent's", scrape(n), []float64{5, 0})
		const unfinished = `{"startTime":"2000-01-01T00:00:07Z","endTime":"0001-01-01T00:00:00Z"}`
		check.Must(n, os.WriteFile(filepath.Join(root, "graceful_node_shutdown_state"), []byte(unfinished), 0o600))
		check.Equal(n, "those of a kubelet that was cut off", scrape(n), []float64{7})
	})
}

func TestBadGroups(t *testing.T) {
	for want, groups := range map[string][]Group{
		"two groups have priority 1":           {{1, time.Second}, {0, 0}, {1, time.Minute}},
		"the period of priority 3 is negative": {{3, -1}},
	} {
		_, err := New("node", store.New(), new(node), Options{Groups: groups})
		check.Contains(t, "the error", fmt.Sprint(err), want)
	}
}
