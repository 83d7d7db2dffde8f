//go:build e2e

// Package cgroup tests cgroups on the host's kernel, of either version. What needs v2, systemd or a
// machine of its own is in test/vm.
package cgroup

import (
	"context"
	"errors"
	"maps"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const (
	mi   = 1 << 20
	none = -1
)

// shares, quota and memory give the files of a pod's cgroup or above, and what they should hold.
func shares(n int) map[string]string {
	if testbed.IsCgroupV2() {
		return map[string]string{"cpu.weight": strconv.Itoa(1 + (n-2)*9999/262142)}
	}
	return map[string]string{"cpu.shares": strconv.Itoa(n)}
}

func quota(microseconds, period int) map[string]string {
	q, p := strconv.Itoa(microseconds), strconv.Itoa(period)
	if testbed.IsCgroupV2() {
		return map[string]string{"cpu.max": strings.Replace(q, "-1", "max", 1) + " " + p}
	}
	return map[string]string{"cpu.cfs_quota_us": q, "cpu.cfs_period_us": p}
}

func memory(bytes int64) map[string]string {
	text := strconv.FormatInt(bytes, 10)
	if testbed.IsCgroupV2() {
		return map[string]string{"memory.max": strings.Replace(text, "-1", "max", 1)}
	}
	return map[string]string{"memory.limit_in_bytes": strings.Replace(text, "-1", "9223372036854771712", 1)}
}

func all(parts ...map[string]string) map[string]string {
	files := map[string]string{}
	for _, part := range parts {
		maps.Copy(files, part)
	}
	return files
}

func idle(name, requests, limits string) v1.Container {
	return testbed.Sized(testbed.Idle(name), requests, limits)
}

func waitGone(t *testing.T, c testbed.Cgroup) {
	t.Helper()
	testbed.Eventually(t, string(c)+" to go", func(context.Context) error {
		if c.Exists() {
			return errors.New("it exists")
		}
		return nil
	})
}

func TestPodCgroups(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	class := &nodev1.RuntimeClass{
		ObjectMeta: metav1.ObjectMeta{Name: "heavy"}, Handler: testbed.RuntimeHandler,
		Overhead: &nodev1.Overhead{PodFixed: testbed.Resources("cpu=50m,memory=16Mi", "").Requests},
	}
	if _, err := node.Cluster.Client.NodeV1().RuntimeClasses().Create(t.Context(), class, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	for name, test := range map[string]struct {
		spec v1.PodSpec
		// The values of the pod, and of its first app container.
		pod, container map[string]string
	}{
		"besteffort": {
			spec:      v1.PodSpec{Containers: []v1.Container{idle("a", "", "")}},
			pod:       all(shares(2), quota(none, 100000), memory(none)),
			container: all(quota(none, 100000), memory(none)),
		},
		"guaranteed with overhead": {
			spec:      v1.PodSpec{RuntimeClassName: &class.Name, Containers: []v1.Container{idle("a", "", "cpu=200m,memory=64Mi")}},
			pod:       all(shares(256), quota(25000, 100000), memory(80*mi)),
			container: all(quota(20000, 100000), memory(64*mi)),
		},
		"init container after a sidecar": {
			spec: v1.PodSpec{
				InitContainers: []v1.Container{
					testbed.Sidecar(idle("side", "cpu=50m,memory=16Mi", "cpu=200m,memory=32Mi")),
					testbed.Sized(testbed.Shell("init", "true"), "cpu=200m,memory=16Mi", "cpu=500m,memory=32Mi"),
				},
				Containers: []v1.Container{idle("a", "cpu=10m,memory=16Mi", "cpu=300m,memory=64Mi")},
			},
			pod:       all(shares(256), quota(70000, 100000), memory(96*mi)),
			container: all(quota(30000, 100000), memory(64*mi)),
		},
		"one container without a memory limit": {
			spec: v1.PodSpec{Containers: []v1.Container{
				idle("a", "cpu=50m", "cpu=200m,memory=64Mi"), idle("b", "cpu=50m", "cpu=200m"),
			}},
			pod:       all(shares(102), quota(40000, 100000), memory(none)),
			container: all(quota(20000, 100000), memory(64*mi)),
		},
		"pod-level resources": {
			spec: v1.PodSpec{
				Resources:  new(testbed.Resources("cpu=100m,memory=32Mi", "cpu=400m,memory=128Mi")),
				Containers: []v1.Container{idle("a", "", "")},
			},
			pod:       all(shares(102), quota(40000, 100000), memory(128*mi)),
			container: all(quota(40000, 100000), memory(128*mi)),
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pod := node.CreatePod(t, &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "pod"}, Spec: test.spec})
			ready := pod.WaitReady(t)
			node.PodCgroup(ready).Check(t, test.pod)
			node.ContainerCgroup(ready, "a").Check(t, test.container)
			pod.Delete(t)
			waitGone(t, node.PodCgroup(ready))
		})
	}
}

func TestOOMScores(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	capacity := node.Object(t).Status.Capacity.Memory().Value()
	scored := func(name string, request int64) v1.Container {
		c := testbed.Shell(name, "cat /proc/self/oom_score_adj; "+testbed.IdleScript)
		if request > 0 {
			c.Resources = testbed.Resources("memory="+strconv.FormatInt(request, 10), "")
		}
		return c
	}
	burstable := testbed.NewPod("burstable", scored("fifth", capacity/5+1), scored("tenth", capacity/10+1))
	burstable.Spec.InitContainers = []v1.Container{testbed.Sidecar(scored("sidecar", mi))}
	for pod, scores := range map[*testbed.Pod]map[string]string{
		node.CreatePod(t, burstable):                                {"fifth": "800", "tenth": "900", "sidecar": "900"},
		node.CreatePod(t, testbed.NewPod("tiny", scored("a", 1))):   {"a": "999"},
		node.CreatePod(t, testbed.NewPod("effort", scored("a", 0))): {"a": "1000"},
	} {
		pod.WaitReady(t)
		for container, want := range scores {
			var got string
			testbed.Eventually(t, "the score of "+container, func(context.Context) error {
				if got = strings.TrimSpace(pod.Logs(t, container)); got == "" {
					return errors.New("the log is empty")
				}
				return nil
			})
			if got != want {
				t.Errorf("%s of %s has the OOM score %s, want %s", container, pod, got, want)
			}
		}
	}
}

func TestMemoryLimitKills(t *testing.T) {
	t.Parallel()
	hog := testbed.NewPod("hog", testbed.Sized(testbed.Shell("a", "sleep 1; exec dd if=/dev/zero of=/dev/null bs=128M"), "", "memory=32Mi"))
	hog.Spec.RestartPolicy = v1.RestartPolicyNever
	node := testbed.SharedNode(t)
	failed := node.CreatePod(t, hog).WaitPhase(t, v1.PodFailed)
	if end := testbed.ContainerStatus(failed, "a").State.Terminated; end == nil || end.ExitCode != 137 {
		t.Errorf("the container ended with %v, want exit code 137", end)
	}
	waitGone(t, node.PodCgroup(failed))
}
