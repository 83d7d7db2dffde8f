//go:build e2e

package eviction

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/eviction"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestPodsRunOutOfMemory(t *testing.T) {
	t.Parallel()
	var host syscall.Sysinfo_t
	check.Must(t, syscall.Sysinfo(&host))
	// The reservation leaves pods a cgroup of 200 MiB, half of it allocatable.
	node := newNode(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.SystemReserved = map[string]string{"memory": fmt.Sprint(host.Totalram*uint64(host.Unit) - 200<<20)}
		c.EvictionHard = map[string]string{"memory.available": "100Mi"}
		c.EvictionPressureTransitionPeriod.Duration = time.Hour
	})
	start(t, node)
	inMemory := v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}

	// The larger pod is within its request.
	spec := scratchPod("large", fill("/scratch/f", "65"), inMemory)
	spec.Spec.Containers[0].Resources.Requests = amount(v1.ResourceMemory, "90Mi")
	large := node.CreatePod(t, spec)
	large.WaitReady(t)
	waitEvicted(t, node.CreatePod(t, scratchPod("greedy", fill("/scratch/f", "50"), inMemory)), "The node was low on resource: memory.", true)

	waitCondition(t, node, v1.NodeMemoryPressure, v1.ConditionTrue)
	waitEvicted(t, node.CreatePod(t, testbed.NewPod("refused", testbed.Idle("main"))), "The node had condition: [MemoryPressure].", false)
	spec = testbed.NewPod("burstable", testbed.Idle("main"))
	spec.Spec.Containers[0].Resources.Requests = amount(v1.ResourceMemory, "5Mi")
	node.CreatePod(t, spec).WaitReady(t)
	wantUnharmed(t, large)
}

func TestProcessIDsRunShort(t *testing.T) {
	t.Parallel()
	node := newNode(t, func(*kubeletconfig.KubeletConfiguration) {})
	start(t, node)
	pod := node.CreatePod(t, scratchPod("victim", "true", v1.EmptyDirVolumeSource{}))
	pod.WaitReady(t)
	node.StopAgent(t)
	// No host has that many.
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.EvictionHard = map[string]string{"pid.available": "1G"} })
	node.StartAgent(t)
	waitCondition(t, node, v1.NodePIDPressure, v1.ConditionTrue)
	testbed.DiffersFromKubelet(t, "the kubelet admits running pods again when it starts, and may refuse this one")
	waitEvicted(t, pod, "The node was low on resource: pids.", true)
}

// Both versions of cgroups report reclaim at the limit, and v1 also a level of usage.
func TestKernelReportsAShortage(t *testing.T) {
	t.Parallel()
	notifier := eviction.CgroupNotifier{Cgroup: testbed.NewRuntime(t, "").CgroupRoot}
	dir, limitFile, headrooms := filepath.Join("/sys/fs/cgroup", notifier.Cgroup), "memory.max", []int64{1 << 40}
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err != nil {
		dir, limitFile, headrooms = filepath.Join("/sys/fs/cgroup/memory", notifier.Cgroup), "memory.limit_in_bytes", []int64{4 << 20, 1 << 40}
	}
	child := filepath.Join(dir, "child")
	check.Must(t, os.Mkdir(child, 0o755))
	check.Must(t, os.WriteFile(filepath.Join(dir, limitFile), []byte("32M"), 0))
	// Reading a hole fills the page cache, which the kernel can always take back.
	sparse := filepath.Join(t.TempDir(), "sparse")
	check.Must(t, os.WriteFile(sparse, nil, 0o600))
	check.Must(t, os.Truncate(sparse, 64<<20))

	for _, headroom := range headrooms {
		quiet, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		if err := notifier.WaitForShortage(quiet, headroom); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with an empty cgroup, got %v", err)
		}
		cancel()

		load := "dd if=/dev/zero of=/dev/null bs=16M count=1"
		if headroom > 32<<20 {
			load = `cat "$1" >/dev/null`
		}
		result := make(chan error, 1)
		go func() { result <- notifier.WaitForShortage(t.Context(), headroom) }()
		testbed.Eventually(t, "a report of "+load, func(context.Context) error {
			check.Must(t, exec.Command("sh", "-ec", `echo $$ >"$0/cgroup.procs"; `+load, child, sparse).Run())
			select {
			case err := <-result:
				check.Must(t, err)
				return nil
			default:
				return errors.New("there was none")
			}
		})
	}
}
