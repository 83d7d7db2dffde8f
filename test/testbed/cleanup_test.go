//go:build e2e

package testbed_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/internal/cgrouptree"
	"github.com/nodekit/nodekit/test/testbed/internal/footprint"
)

// endingVar makes TestNothingIsLeft the test that ends badly, in a bed of its own.
const endingVar = "TESTBED_TEST_ENDING"

func TestNothingIsLeft(t *testing.T) {
	if ending := os.Getenv(endingVar); ending != "" {
		runPodThenEnd(t, ending)
		return
	}
	t.Parallel()
	for _, tc := range []struct {
		ending    string
		signal    syscall.Signal
		keepsLogs bool
	}{
		{ending: "success"},
		{ending: "failure", keepsLogs: true},
		{ending: "panic", keepsLogs: true}, // A timeout is a panic outside the test's goroutine, too.
		{ending: "interrupt", signal: syscall.SIGINT},
		{ending: "quit", signal: syscall.SIGQUIT, keepsLogs: true},
		{ending: "kill", signal: syscall.SIGKILL, keepsLogs: true},
	} {
		t.Run(tc.ending, func(t *testing.T) {
			t.Parallel()
			cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^TestNothingIsLeft$")
			cmd.Env = append(os.Environ(), endingVar+"="+tc.ending)
			stdout, err := cmd.StdoutPipe()
			if err != nil {
				t.Fatal(err)
			}
			cmd.Stderr = cmd.Stdout
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			output := bufio.NewReader(stdout)
			first, _ := output.ReadString('\n')
			rootDir, logFile, ok := strings.Cut(strings.TrimSpace(first), "\t")
			if !ok {
				rest, _ := io.ReadAll(output)
				t.Fatalf("the bed did not start: %s%s", first, rest)
			}
			logDir := filepath.Dir(filepath.Dir(logFile))
			t.Cleanup(func() { os.RemoveAll(logDir) })
			bedDir := filepath.Dir(filepath.Dir(rootDir))
			used := footprint.Take(t, cmd.Process.Pid, bedDir)
			loops := loopDevicesBelow(t, bedDir, 2)

			if tc.signal != 0 {
				err = cmd.Process.Signal(tc.signal)
			} else {
				err = os.WriteFile(filepath.Join(rootDir, "end"), nil, 0o600)
			}
			if err != nil {
				t.Fatal(err)
			}
			rest, _ := io.ReadAll(output)
			if err := cmd.Wait(); (err == nil) != (tc.ending == "success") {
				t.Errorf("the test ended with %v: %s", err, rest)
			}
			if tc.signal == syscall.SIGKILL { // Only the next bed can clean up.
				if out, err := exec.Command("/proc/self/exe", "-test.run=^$").CombinedOutput(); err != nil {
					t.Fatalf("the next bed: %v: %s", err, out)
				}
			}
			testbed.Eventually(t, "everything to go", func(context.Context) error { return errors.Join(used.Left(), loops.left()) })
			if _, err := os.Stat(logFile); (err == nil) != tc.keepsLogs {
				t.Errorf("the agent's log: %v, want kept: %v", err, tc.keepsLogs)
			}
		})
	}
}

func runPodThenEnd(t *testing.T, ending string) {
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{})
	runStaticPod(t, node)
	stackLoopDevices(t, filepath.Dir(filepath.Dir(node.RootDir)), node.RootDir)
	fmt.Printf("%s\t%s\n", node.RootDir, node.AgentLogFile)
	testbed.Eventually(t, "the word to end", func(context.Context) error {
		_, err := os.Stat(filepath.Join(node.RootDir, "end"))
		return err
	})
	switch ending {
	case "failure":
		t.Fatal("on purpose")
	case "panic":
		go panic("on purpose")
		time.Sleep(testbed.Patience)
	}
}

// runStaticPod starts a pod whose container ignores SIGTERM.
func runStaticPod(t *testing.T, node *testbed.Node) {
	node.WriteManifest(t, testbed.NewPod("static", testbed.Shell("main", "exec sleep 3600")))
	testbed.Eventually(t, "a running container", func(context.Context) error {
		containers := node.Runtime.Containers(t, "")
		if len(containers) == 0 || containers[0].State != runtimeapi.ContainerState_CONTAINER_RUNNING {
			return fmt.Errorf("there are %v", containers)
		}
		return nil
	})
}

func TestNodeGoesWithItsTest(t *testing.T) {
	t.Parallel()
	var paths []string
	t.Run("owner", func(t *testing.T) {
		node := testbed.NewStandaloneNode(t, testbed.NodeOptions{})
		runStaticPod(t, node)
		cgroups, err := cgrouptree.Dirs(node.Runtime.CgroupRoot)
		if err != nil {
			t.Fatal(err)
		}
		pids, err := cgrouptree.Processes(node.Runtime.CgroupRoot)
		if err != nil || len(pids) == 0 {
			t.Fatalf("the pod's processes are %v, %v", pids, err)
		}
		paths = append(cgroups, node.RootDir, "/run/netns/"+node.Name)
		for _, pid := range append(pids, node.AgentPID(), node.Runtime.PID()) {
			paths = append(paths, fmt.Sprint("/proc/", pid))
		}
	})
	testbed.Eventually(t, "everything to go", func(context.Context) error { return footprint.Footprint(paths).Left() })
}
