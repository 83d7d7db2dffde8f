//go:build e2e

package vm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/test/testbed"
)

const (
	mebi = 1 << 20
	many = math.MaxFloat64
)

func between(what string, value, least, most float64) error {
	if value < least || value > most {
		return fmt.Errorf("%s is %v, want %v to %v", what, value, least, most)
	}
	return nil
}

// metrics is a scrape in the text format.
type metrics string

// sum checks the sum of the series that have the name and all the labels, such as `pod="web"`.
func (m metrics) sum(name string, least, most float64, labels ...string) error {
	var sum float64
	var found bool
	for line := range strings.Lines(string(m)) {
		words := strings.FieldsFunc(line, func(r rune) bool { return strings.ContainsRune("{,}", r) })
		if words[0] != name || slices.ContainsFunc(labels, func(label string) bool { return !slices.Contains(words, label) }) {
			continue
		}
		value, err := strconv.ParseFloat(strings.Fields(words[len(words)-1])[0], 64)
		if err != nil {
			return err
		}
		sum, found = sum+value, true
	}
	if !found {
		return fmt.Errorf("there is no %s%v", name, labels)
	}
	return between(fmt.Sprint(name, labels), sum, least, most)
}

// checkUsageFigures checks those that need cgroup v2, a disk or swap. The node must have LimitedSwap.
func checkUsageFigures(t *testing.T, node *testbed.Node) {
	t.Helper()
	// It holds 8 MiB more than fits, and may swap half of its request.
	swapper := testbed.Sized(testbed.Shell("swapper", "dd if=/dev/zero bs=72M count=1 | sleep 3600"), "memory=60Mi", "memory=64Mi")
	writer := testbed.Shell("writer", "dd if=/dev/zero of=/scratch/f bs=1M count=16 oflag=direct; dd if=/scratch/f of=/dev/null bs=1M count=8 iflag=direct; "+testbed.IdleScript)
	writer.VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}}
	spec := testbed.NewPod("usage", swapper, writer)
	spec.Spec.Volumes = []v1.Volume{{Name: "scratch"}}
	spec.Spec.TerminationGracePeriodSeconds = new(int64(1))
	pod := node.CreatePod(t, spec)
	swapLimit, err := strconv.ParseFloat(node.ContainerCgroup(pod.WaitReady(t), "swapper").Read(t, "memory.swap.max"), 64)
	if err != nil {
		t.Fatal(err)
	}

	client := node.HTTPClient(t, "admin", "system:masters")
	waitFor := func(path string, verify func(body []byte) error) {
		t.Helper()
		testbed.Eventually(t, "the figures of "+path, func(context.Context) error {
			response, err := client.Get(node.URL() + path)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			return errors.Join(err, verify(body))
		})
	}
	if !testbed.IsKubelet() { // whose cAdvisor is not told of this node's containerd
		waitFor("/metrics/cadvisor", func(body []byte) error { return checkContainerMetrics(metrics(body), swapLimit) })
	}
	waitFor("/metrics/resource", func(body []byte) error {
		m := metrics(body)
		return errors.Join(
			m.sum("container_swap_usage_bytes", 8*mebi, swapLimit, `container="swapper"`),
			m.sum("container_swap_limit_bytes", swapLimit, swapLimit, `container="swapper"`),
			m.sum("container_swap_usage_bytes", 0, 0, `container="writer"`),
			m.sum("pod_swap_usage_bytes", 8*mebi, swapLimit+mebi, `pod="usage"`)) // with the sandbox's
	})
	waitFor("/stats/summary", func(body []byte) error { return checkPressureAndSwap(body, pod) })
	pod.Delete(t)
	pod.WaitGone(t)
}

func checkContainerMetrics(m metrics, swapLimit float64) error {
	const swapper, writer = `container="swapper"`, `container="writer"`
	return errors.Join(
		m.sum("container_memory_swap", 8*mebi, swapLimit, swapper),
		m.sum("container_spec_memory_swap_limit_bytes", swapLimit, swapLimit, swapper),
		m.sum("container_memory_max_usage_bytes", 63*mebi, 65*mebi, swapper),
		m.sum("container_memory_failcnt", 1, many, swapper),
		m.sum("container_memory_failcnt", 0, 0, writer),
		m.sum("container_processes", 3, 3, swapper),
		m.sum("container_threads", 3, 3, swapper),
		m.sum("container_pressure_memory_waiting_seconds_total", 1e-3, 600, swapper),
		m.sum("container_pressure_memory_stalled_seconds_total", 0, 0, writer),
		m.sum("container_pressure_io_stalled_seconds_total", 1e-4, 600, writer),
		m.sum("container_pressure_cpu_waiting_seconds_total", 1e-3, many, `id="/"`),
		m.sum("container_fs_writes_bytes_total", 16*mebi, 17*mebi, writer),
		m.sum("container_fs_reads_bytes_total", 8*mebi, 12*mebi, writer),
		m.sum("container_fs_writes_total", 16, 5000, writer),
		m.sum("container_blkio_device_usage_total", 16*mebi, 17*mebi, writer, `operation="Write"`),
		m.sum("container_fs_sector_writes_total", 16*mebi/512, many, `id="/"`),
		m.sum("container_fs_usage_bytes", 100*mebi, 8<<30, `id="/"`), // with the bed's programs
		m.sum("machine_swap_bytes", 2047*mebi, 2048*mebi))
}

func checkPressureAndSwap(body []byte, want *testbed.Pod) error {
	var summary statsapi.Summary
	if err := json.Unmarshal(body, &summary); err != nil {
		return err
	}
	i := slices.IndexFunc(summary.Pods, func(p statsapi.PodStats) bool { return p.PodRef.UID == string(want.UID) })
	if i < 0 {
		return errors.New("the pod is not listed")
	}
	node, pod := summary.Node, summary.Pods[i]
	var errs []error
	for _, c := range []statsapi.ContainerStats{
		{Name: "the node", Memory: node.Memory, IO: node.IO, Swap: node.Swap},
		{Name: "the pod", Memory: pod.Memory, IO: pod.IO, Swap: pod.Swap},
	} {
		if c.Memory == nil || c.Memory.PSI == nil || c.IO == nil || c.Swap == nil {
			return fmt.Errorf("figures are missing from %+v", c)
		}
		errs = append(errs,
			between("the wait for memory of "+c.Name, float64(c.Memory.PSI.Some.Total), 1, many),
			between("the wait for I/O of "+c.Name, float64(c.IO.PSI.Some.Total), 1, many),
			between("the swap of "+c.Name, float64(*c.Swap.SwapUsageBytes), 8*mebi, 2048*mebi))
	}
	return errors.Join(errs...)
}
