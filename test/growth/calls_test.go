//go:build e2e

package growth

import (
	"context"
	"fmt"
	"math"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

// A budget has the least and the most of each call and request that a pod may cost. Of what it
// lacks there must be none.
type budget map[string]struct{ least, most int }

var (
	podStart = budget{
		"ImageStatus":      {1, 2}, // One is the look ahead, beside the sandbox's start.
		"RunPodSandbox":    {1, 1},
		"PodSandboxStatus": {0, 1},
		"CreateContainer":  {1, 1},
		"StartContainer":   {1, 1},
		"ContainerStatus":  {0, 1},
		// The worker looks at first, and after the sandbox's start and the container's.
		"StreamPodSandboxes by filter": {0, 3},
		"StreamContainers by filter":   {0, 3},

		"create serviceaccounts/token": {1, 1},
		"create events":                {3, 3}, // Pulled, Created, Started
		"patch pods/status":            {1, 4}, // ready, and on a slow machine pending, with a sandbox and running
	}
	podDeletion = budget{
		"StopContainer":    {1, 1},
		"ContainerStatus":  {0, 1},
		"StopPodSandbox":   {1, 1},
		"RemoveContainer":  {0, 1},
		"RemovePodSandbox": {1, 1},
		// It looks after each of the two stops and the event of each, unless those come together.
		"StreamPodSandboxes by filter": {0, 4},
		"StreamContainers by filter":   {0, 4},

		"create events":     {1, 1}, // Killing
		"patch pods/status": {1, 3}, // not ready, terminated, ended
		"delete pods":       {1, 1},
	}
	// The log rotator asks once where each container's log is.
	steadyPod = budget{"ContainerStatus": {0, 1}}
)

// routine is what a node does whatever its pods do, with the shortest time between two of each.
var routine = map[string]time.Duration{
	"StreamPodSandboxes": 30 * time.Second,
	"StreamContainers":   30 * time.Second,
	"StreamImages":       30 * time.Second,
	"Status":             10 * time.Second,
	"Version":            10 * time.Second,
	// A relist that catches a pod in mid-change has its worker look again.
	"StreamPodSandboxes by filter": 30 * time.Second,
	"StreamContainers by filter":   30 * time.Second,

	"update leases":       10 * time.Second,
	"get csinodes":        3 * time.Minute,
	"patch nodes/status":  5 * time.Minute,
	"watch nodes":         5 * time.Minute,
	"watch pods":          5 * time.Minute,
	"watch services":      5 * time.Minute,
	"watch configmaps":    5 * time.Minute,
	"list resourceslices": math.MaxInt64, // once, for those of drivers that have gone
}

func TestCallsAndRequests(t *testing.T) {
	testbed.DiffersFromKubelet(t, "it lists the runtime's pods every second")
	cluster, auditLog := newAuditedCluster(t)

	t.Run("a pod costs the same beside few and many", func(t *testing.T) {
		t.Parallel()
		// So many that one call more for each can't pass for routine.
		const counted = 8
		n := newCountedNode(t, cluster, auditLog, func(c *kubeletconfig.KubeletConfiguration) {
			c.MaxPods, c.KubeAPIQPS, c.EventRecordQPS = 200+counted, new(int32(1000)), new(int32(0))
			c.ContainerLogMonitorInterval = &metav1.Duration{Duration: time.Hour}
		})
		others := 0
		for _, crowd := range []int{5, 200} {
			n.startAndSettle(crowd - others)
			others = crowd
			var names []string
			n.expect(fmt.Sprint("a start beside ", crowd), podStart, counted, func() {
				for range counted {
					names = append(names, n.start(1)...)
				}
			})
			n.expect(fmt.Sprint("a deletion beside ", crowd), podDeletion, counted, func() {
				for _, name := range names {
					n.delete(name)
				}
			})
		}
	})

	t.Run("steady pods cost nothing", func(t *testing.T) {
		t.Parallel()
		const pods = 20
		n := newCountedNode(t, cluster, auditLog, func(c *kubeletconfig.KubeletConfiguration) {
			c.ContainerLogMonitorInterval = &metav1.Duration{Duration: 3 * time.Second}
		})
		n.probe.PeriodSeconds = 2
		n.startAndSettle(pods)
		n.expect("a steady period", steadyPod, pods, func() {
			n.await(n.tally(), counts{"StreamContainers": 1, "update leases": 2})
		})
	})
}

// startAndSettle waits for the pods' events too, which trail their statuses.
func (n *countedNode) startAndSettle(pods int) {
	n.t.Helper()
	before := n.tally()
	n.start(pods)
	n.await(before, counts{"create events": pods * podStart["create events"].least})
}

// expect checks what some work costs for each of so many pods. A slow machine only adds to what
// counts as routine.
func (n *countedNode) expect(what string, each budget, pods int, work func()) {
	n.t.Helper()
	began, before := time.Now(), n.tally()
	work()
	least := counts{}
	for name, bounds := range each {
		least[name] = pods * bounds.least
	}
	for name, count := range n.await(before, least) {
		most := pods * each[name].most
		if period, ok := routine[name]; ok {
			most += 2 + int(time.Since(began)/period) // One that was due earlier may arrive late.
		}
		if count > most {
			n.t.Errorf("%s: %d pods took %d of %q, want at most %d", what, pods, count, name, most)
		}
	}
}

// await returns the counts since an earlier tally, once they have reached the given ones.
func (n *countedNode) await(earlier, least counts) (since counts) {
	n.t.Helper()
	testbed.Eventually(n.t, "the agent's calls and requests", func(context.Context) error {
		since = n.tally()
		for name, count := range earlier {
			since[name] -= count
		}
		for name, want := range least {
			if since[name] < want {
				return fmt.Errorf("there have been %d of %q, want %d", since[name], name, want)
			}
		}
		return nil
	})
	return since
}
