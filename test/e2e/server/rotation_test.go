//go:build e2e

package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestLogIsRotatedWhateverTheAPIServerKnows(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.ContainerLogMaxSize, c.ContainerLogMaxFiles = "1Ki", new(int32(100))
		c.ContainerLogMonitorInterval = &metav1.Duration{Duration: 3 * time.Second}
	}})
	main := testbed.Shell("main", "while sleep 0.5; do seq 300; done")
	main.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"sleep", "3600"}}}}
	node.CreatePod(t, testbed.NewPod("chatty", main))
	waitForRotation := func(when string) {
		t.Helper()
		rotated := func() int {
			paths, _ := filepath.Glob(filepath.Join(node.PodLogsDir, "*/main/0.log.*"))
			return len(paths)
		}
		before := rotated()
		testbed.Eventually(t, "rotations "+when, func(context.Context) error {
			if rotated() < before+2 {
				return errors.New("there were too few")
			}
			return nil
		})
	}
	waitForRotation("during the postStart handler")

	cluster.StopAPIServer(t)
	node.KillAgent(t)
	node.StartAgent(t)
	waitForRotation("by an agent that has never seen the pod's spec")
}

func TestLogsAreReadAcrossRotations(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet reads only the live file")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.ContainerLogMaxSize, c.ContainerLogMaxFiles = "1Ki", new(int32(100))
		c.ContainerLogMonitorInterval = &metav1.Duration{Duration: 3 * time.Second}
	}})
	const batches = 3
	// Each batch ends within a line, and waits for its rotation. The second instance idles.
	main := testbed.Shell("main", `[ -e /shared/ran ] && { `+testbed.IdleScript+`; }; touch /shared/ran
		for i in 1 2 3; do
			seq ${i}000 ${i}999; printf %020000d $i
			until [ -e /shared/$i ]; do sleep 0.1; done
			echo " end"
		done
		exit 1`)
	main.TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
	spec, shared := testbed.NewPod("chatty", main), testbed.HostDir(t)
	testbed.MountHostDir(spec, "shared", shared)
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	logs := func(opts v1.PodLogOptions) *rest.Request {
		return node.Cluster.Client.CoreV1().Pods(pod.Namespace).GetLogs(pod.Name, &opts)
	}
	follower, err := logs(v1.PodLogOptions{Follow: true}).Stream(t.Context())
	check.Must(t, err)
	defer follower.Close()

	var want string
	for batch := 1; batch <= batches; batch++ {
		for i := range 1000 {
			want += fmt.Sprintln(batch*1000 + i)
		}
		want += fmt.Sprintf("%020000d end\n", batch)
		testbed.Eventually(t, "a rotation after the batch", func(ctx context.Context) error {
			paths, _ := filepath.Glob(filepath.Join(node.PodLogsDir, "*/main/0.log"))
			got, err := logs(v1.PodLogOptions{}).DoRaw(ctx)
			if err != nil || len(paths) == 0 {
				return errors.Join(err, errors.New("there is no log"))
			}
			if !strings.HasPrefix(want, string(got)) {
				t.Fatalf("the log's %d bytes are not the first that were written", len(got))
			}
			if live, err := os.Stat(paths[0]); err != nil || live.Size() > 0 || len(got) != len(want)-len(" end\n") {
				return fmt.Errorf("the log has %d bytes of %d", len(got), len(want))
			}
			return nil
		})
		testbed.WriteFile(t, filepath.Join(shared, strconv.Itoa(batch)), "")
	}
	expect := func(what string, got []byte, err error, want string) {
		t.Helper()
		if err != nil || string(got) != want {
			t.Errorf("%s: got %d bytes, %v; want %d", what, len(got), err, len(want))
		}
	}
	followed, err := io.ReadAll(follower)
	expect("--follow", followed, err, want)

	status := pod.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 })
	expect("the termination message", []byte(status.LastTerminationState.Terminated.Message), nil, want[len(want)-2048:])
	if archives, _ := filepath.Glob(filepath.Join(node.PodLogsDir, "*/main/0.log.*.gz")); len(archives) == 0 {
		t.Error("no file is compressed")
	}
	lines := slices.Collect(strings.Lines(want))
	for name, c := range map[string]struct {
		opts v1.PodLogOptions
		want string
	}{
		"all":           {v1.PodLogOptions{}, want},
		"--tail=2":      {v1.PodLogOptions{TailLines: new(int64(2))}, strings.Join(lines[len(lines)-2:], "")},
		"--tail=2500":   {v1.PodLogOptions{TailLines: new(int64(2500))}, strings.Join(lines[len(lines)-2500:], "")},
		"--limit-bytes": {v1.PodLogOptions{LimitBytes: new(int64(30_000))}, want[:30_000]},
		"--since":       {v1.PodLogOptions{SinceSeconds: new(int64(3600))}, want},
	} {
		c.opts.Previous = true
		got, err := logs(c.opts).DoRaw(t.Context())
		expect("--previous "+name, got, err, c.want)
	}
	stamped, err := logs(v1.PodLogOptions{Previous: true, Timestamps: true}).DoRaw(t.Context())
	expect("--timestamps", regexp.MustCompile(`(?m)^\S+T\S+ `).ReplaceAll(stamped, nil), err, want)
}
