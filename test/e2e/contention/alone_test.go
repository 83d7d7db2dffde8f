//go:build e2e

package contention

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/node/contention"
	"github.com/nodekit/nodekit/test/e2e/contention/scenario"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// bareNode has cgroups as a kubelet would make them, and plain processes in them.
type bareNode struct {
	root string // as below a mount
	dir  string // in the v2 tree
}

func newBareNode(t testing.TB) bareNode {
	root, mount := testbed.NewRuntime(t, "").CgroupRoot, "/sys/fs/cgroup/unified"
	if testbed.IsCgroupV2() {
		mount = "/sys/fs/cgroup"
	}
	return bareNode{root, filepath.Join(mount, root)}
}

// cgroup makes the cgroup of a pod's one container, or one below that.
func (n bareNode) cgroup(t testing.TB, pod, below string) string {
	dir := filepath.Join(n.dir, "kubepods", "pod"+pod, "id-"+pod, below)
	check.Must(t, os.MkdirAll(dir, 0o755))
	return dir
}

func startIn(t testing.TB, cgroup string, command *exec.Cmd) {
	dir, err := os.Open(cgroup)
	check.Must(t, err)
	defer dir.Close()
	command.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd())}
	check.Must(t, command.Start())
}

// monitor returns once the pods are measured. It runs until stop, or the end of the test.
func (n bareNode) monitor(t testing.TB, pods ...string) (_ *contention.Monitor, stop func()) {
	monitor, err := contention.New(contention.Options{PodsCgroup: n.root})
	check.Must(t, err)
	for _, name := range pods {
		n.cgroup(t, name, "")
		monitor.SetPod(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}}, &v1.PodStatus{
			ContainerStatuses: []v1.ContainerStatus{{
				Name: "main", ContainerID: "bare://id-" + name, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}},
			}},
		})
	}
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() { result <- monitor.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-result; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	testbed.Eventually(t, "the pods to be found", func(context.Context) error {
		stats, err := monitor.Stats()
		check.Must(t, err)
		if len(stats) != len(pods) {
			return fmt.Errorf("%d were", len(stats))
		}
		return nil
	})
	return monitor, stop
}

// A busy process of one pod wakes a process of another, which is in a cgroup below
// its container's. Each must have as many waits as the kernel gave it turns.
func TestWaitsAreChargedToWhoWaited(t *testing.T) {
	node := newBareNode(t)
	monitor, stop := node.monitor(t, "sleeper", "untouched", "waker")

	// The waker sleeps once for each line, and the sleeper is woken by every tenth.
	waker := exec.Command("sh", "-c", `while read -r line; do echo >&3; [ -z "$line" ] || echo; done`)
	sleeper := exec.Command("cat")
	input, err := waker.StdinPipe()
	check.Must(t, err)
	sleeper.Stdin, err = waker.StdoutPipe()
	check.Must(t, err)
	output, err := sleeper.StdoutPipe()
	check.Must(t, err)
	acks, ackWriter, err := os.Pipe()
	check.Must(t, err)
	defer acks.Close()
	defer ackWriter.Close()
	waker.ExtraFiles = []*os.File{ackWriter}
	startIn(t, node.cgroup(t, "sleeper", "nested/deeper"), sleeper)
	startIn(t, node.cgroup(t, "waker", ""), waker)
	defer func() {
		input.Close()
		check.Must(t, waker.Wait())
		check.Must(t, sleeper.Wait())
	}()
	exchange := func(line string, replies ...io.Reader) {
		_, err := io.WriteString(input, line)
		check.Must(t, err)
		for _, reply := range replies {
			_, err := reply.Read(make([]byte, 1))
			check.Must(t, err)
		}
	}
	for range 50 {
		for range 9 {
			exchange("\n", acks)
		}
		exchange("pass it on\n", acks, output)
	}

	testbed.Eventually(t, "the waits to be the kernel's", func(context.Context) error {
		stats, err := monitor.Stats()
		check.Must(t, err)
		for i, want := range []uint64{turns(t, sleeper), 0, turns(t, waker)} {
			if got := stats[i].Waits.Count(); got != want {
				return fmt.Errorf("%s has %d waits, and had %d turns", stats[i].Pod.Name, got, want)
			}
		}
		return nil
	})

	stop()
	for _, field := range []string{"map_id", "prog_id"} {
		if left := scenario.Descriptors(t, os.Getpid(), field); len(left) > 0 {
			t.Errorf("after Run, descriptors have the %s %v", field, left)
		}
	}
}

func turns(t *testing.T, process *exec.Cmd) (count uint64) {
	line, err := os.ReadFile(fmt.Sprintf("/proc/%d/schedstat", process.Process.Pid))
	check.Must(t, err)
	_, err = fmt.Sscan(string(line), new(uint64), new(uint64), &count)
	check.Must(t, err)
	return count
}
