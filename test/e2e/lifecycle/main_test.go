//go:build e2e

// Package lifecycle tests how the agent starts, restarts, stops and adopts pods.
package lifecycle

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

var releases = []testbed.Containerd{testbed.Containerd2, testbed.Containerd16}

// onBoth runs a test on the shared node of each release of containerd.
func onBoth(t *testing.T, test func(*testing.T, *testbed.Node)) {
	t.Parallel()
	for _, release := range releases {
		t.Run("containerd "+string(release), func(t *testing.T) {
			t.Parallel()
			test(t, testbed.SharedNodeOn(t, release))
		})
	}
}

// A journal is a directory of the host that containers see as /j. They append
// words to /j/log, and wait for files that the test makes.
type journal struct {
	*testing.T
	dir string
}

func newJournal(t *testing.T, pod *v1.Pod) journal {
	j := journal{t, testbed.HostDir(t)}
	testbed.MountHostDir(pod, "j", j.dir)
	return j
}

func note(word string) string  { return "echo " + word + " >> /j/log; " }
func await(file string) string { return "until [ -e /j/" + file + " ]; do sleep 0.2; done; " }

// untilSignal notes the signal after the given command, and exits.
func untilSignal(name, onSignal string) string {
	return "trap '" + onSignal + note(name+"-stopped") + "exit 0' TERM; " + note(name) + "touch /j/" + name + "; while :; do sleep 3600 & wait; done"
}

func (j journal) touch(file string) {
	j.Helper()
	if err := os.WriteFile(filepath.Join(j.dir, file), nil, 0o600); err != nil {
		j.Fatal(err)
	}
}

// want waits for as many words as it expects, and compares them.
func (j journal) want(words string) {
	j.Helper()
	var got []string
	testbed.Eventually(j, "the journal to read "+words, func(context.Context) error {
		content, _ := os.ReadFile(filepath.Join(j.dir, "log"))
		if got = strings.Fields(string(content)); len(got) < len(strings.Fields(words)) {
			return fmt.Errorf("it reads %q", got)
		}
		return nil
	})
	if strings.Join(got, " ") != words {
		j.Errorf("the journal reads %q, want %q", strings.Join(got, " "), words)
	}
}

func run(script string) *v1.LifecycleHandler {
	return &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", script}}}
}

func withPolicy(policy v1.RestartPolicy, pod *v1.Pod) *v1.Pod {
	pod.Spec.RestartPolicy = policy
	return pod
}

func runningAfter(restarts int32) func(v1.ContainerStatus) bool {
	return func(s v1.ContainerStatus) bool { return s.State.Running != nil && s.RestartCount == restarts }
}

func stopSandbox(t *testing.T, node *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	for _, sandbox := range node.Runtime.Sandboxes(t, pod.UID) {
		// The agent may stop it at the same time, and containerd may then fail either call.
		testbed.Eventually(t, "the sandbox to stop", func(ctx context.Context) error {
			_, err := node.Runtime.CRI.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.Id})
			if status.Code(err) == codes.NotFound {
				return nil
			}
			return err
		})
	}
}

// killSandbox kills the sandbox's own process, and leaves its containers running. A pod
// that restarts its containers needs this: stopSandbox kills them first, and a quick
// agent starts them again before the sandbox is gone.
func killSandbox(t *testing.T, node *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	for _, sandbox := range node.Runtime.Sandboxes(t, pod.UID) {
		status, err := node.Runtime.CRI.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandbox.Id, Verbose: true})
		check.Must(t, err)
		var info struct{ PID int }
		if err := json.Unmarshal([]byte(status.Info["info"]), &info); err != nil || info.PID <= 0 {
			t.Fatalf("the runtime names no process for sandbox %s: %q", sandbox.Id, status.Info["info"])
		}
		check.Must(t, syscall.Kill(info.PID, syscall.SIGKILL))
	}
}

func waitNothingRuns(t *testing.T, node *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	testbed.Eventually(t, "the sandbox of "+pod.Name+" to stop", func(context.Context) error {
		for _, sandbox := range node.Runtime.Sandboxes(t, pod.UID) {
			if sandbox.State == runtimeapi.PodSandboxState_SANDBOX_READY {
				return fmt.Errorf("%s is ready", sandbox.Id)
			}
		}
		return nil
	})
}
