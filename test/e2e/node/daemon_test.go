//go:build e2e

package node

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// startAsUnit starts the agent as systemd would, and returns a function that waits for a notification.
func startAsUnit(t *testing.T, node *testbed.Node) (await func(state string)) {
	dir := t.TempDir()
	socket, script := filepath.Join(dir, "notify"), filepath.Join(dir, "unit")
	systemd, err := net.ListenPacket("unixgram", socket)
	check.Must(t, err)
	t.Cleanup(func() { systemd.Close() })
	states := make(chan string, 1000)
	go func() {
		for message := make([]byte, 100); ; {
			n, _, err := systemd.ReadFrom(message)
			if err != nil {
				return
			}
			states <- string(message[:n])
		}
	}()

	// A shell writes the script: a file that this process had open could be busy in a parallel fork.
	content := fmt.Sprintf("#!/bin/sh\nNOTIFY_SOCKET=%q WATCHDOG_USEC=3000000 WATCHDOG_PID=$$ exec %q \"$@\"\n", socket, testbed.AgentBinary(t))
	check.Must(t, exec.Command("sh", "-c", `printf %s "$1" >"$0" && chmod +x "$0"`, script, content).Run())
	node.StartAgentBinary(t, script)
	return func(want string) {
		t.Helper()
		for timeout := time.After(testbed.Patience); ; {
			select {
			case state := <-states:
				if state == want {
					return
				}
			case <-timeout:
				t.Fatalf("systemd was never told %s", want)
			}
		}
	}
}

func TestLifeAsAUnit(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet doesn't tell systemd that it stops")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	await := startAsUnit(t, node)
	await("READY=1")
	await("WATCHDOG=1")

	// SIGTERM comes amid a long preStop hook, a followed log and a runtime that has stopped answering.
	spec := testbed.NewPod("ending", testbed.Idle("main"))
	spec.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	spec.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 3000}}}
	ending, steady := node.CreatePod(t, spec), node.CreatePod(t, testbed.NewPod("steady", testbed.Shell("main", "echo hello; "+testbed.IdleScript)))
	ending.WaitReady(t)
	steady.WaitReady(t)
	ending.Delete(t)
	ending.WaitEvent(t, "Killing")
	log, err := node.Cluster.Client.CoreV1().Pods(steady.Namespace).GetLogs(steady.Name, &v1.PodLogOptions{Follow: true}).Stream(t.Context())
	check.Must(t, err)
	defer log.Close()
	check.Must(t, syscall.Kill(node.Runtime.PID(), syscall.SIGSTOP))
	node.CreatePod(t, testbed.NewPod("starting", testbed.Idle("main")))
	await("WATCHDOG=1")

	node.StopAgent(t)
	check.Must(t, syscall.Kill(node.Runtime.PID(), syscall.SIGCONT))
	await("STOPPING=1")
	if _, stuck, found := strings.Cut(node.AgentLog(t), "did not stop"); found {
		t.Errorf("the agent had to leave parts behind: %s", stuck)
	}
	for _, pod := range []*testbed.Pod{ending, steady} {
		if got := node.Runtime.Containers(t, pod.UID); len(got) != 1 || got[0].GetState() != runtimeapi.ContainerState_CONTAINER_RUNNING {
			t.Errorf("%s has the containers %v", pod, got)
		}
	}
}

func TestVersionIsSetAtLinkTime(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test builds the agent itself")
	const version = "v1.33.7+vendor"
	kubelet := filepath.Join(t.TempDir(), "kubelet")
	build := exec.Command("go", "build", "-o", kubelet, "-ldflags=-s -X main.kubeletVersion="+version, "../../../examples/nodeagent")
	build.Env = append(os.Environ(), "GOPROXY=off")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	printed, err := node.Command(kubelet, "--version")
	check.Must(t, err)
	check.Equal(t, "--version", printed, "Kubernetes "+version+"\n")
	node.StartAgentBinary(t, kubelet)
	check.Equal(t, "the Node's version", node.WaitReady(t).Status.NodeInfo.KubeletVersion, version)
}

func TestClaimSharesAPrivateMount(t *testing.T) {
	t.Parallel()
	disk := t.TempDir()
	root := filepath.Join(disk, "root")
	check.Must(t, syscall.Mount("tmpfs", disk, "tmpfs", 0, ""))
	defer func() { check.Must(t, syscall.Unmount(disk, syscall.MNT_DETACH)) }()
	check.Must(t, syscall.Mount("", disk, "", syscall.MS_PRIVATE, ""))
	for range 2 {
		release, err := daemon.Claim(t.Context(), root, daemon.ClaimOptions{ShareMounts: true})
		check.Must(t, err)
		release()
	}

	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(disk))
	check.Must(t, err)
	var got []string
	for _, mount := range mounts {
		kind, _, _ := strings.Cut(mount.Optional, ":")
		got = append(got, mount.Mountpoint+" "+kind)
	}
	check.Equal(t, "mounts", got, []string{disk + " ", root + " shared"})
}
