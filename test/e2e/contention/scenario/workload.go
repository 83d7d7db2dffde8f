//go:build e2e

package scenario

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// workload is a pod with processes that never sleep. They spin only between SIGCONT
// and SIGSTOP, because all else is slow meanwhile.
type workload struct {
	*testbed.Pod
	node     node
	spinners int
	cgroup   testbed.Cgroup // set by waitStopped
	moves    int
}

// create confines the spinners to the CPUs, unless that list is empty.
func (n node) create(t *testing.T, name, cpus string, spinners int, requests, limits string) *workload {
	t.Helper()
	c := testbed.Shell("main", strings.Repeat("sh -c 'kill -STOP $$$$; while :; do :; done' & ", spinners)+"wait")
	if cpus != "" {
		c.Command = append([]string{"taskset", "-c", cpus}, c.Command...)
	}
	return &workload{Pod: n.CreatePod(t, testbed.NewPod(name, testbed.Sized(c, requests, limits))), node: n, spinners: spinners}
}

// waitStopped returns once the spinners are ready for SIGCONT.
func (l *workload) waitStopped(t *testing.T) {
	t.Helper()
	l.cgroup = l.node.ContainerCgroup(l.WaitReady(t), "main")
	testbed.Eventually(t, "the spinners of "+l.Name, func(context.Context) error {
		stopped := 0
		for _, pid := range l.processes(t) {
			if status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)); strings.Contains(string(status), "(stopped)") {
				stopped++
			}
		}
		if stopped != l.spinners {
			return fmt.Errorf("%d have stopped", stopped)
		}
		return nil
	})
}

func (l *workload) signal(t *testing.T, signal unix.Signal) {
	t.Helper()
	for _, pid := range l.processes(t) {
		check.Must(t, unix.Kill(pid, signal))
	}
}

func (l *workload) write(t *testing.T, file, value string) {
	t.Helper()
	check.Must(t, os.WriteFile(l.cgroup.File(file), []byte(value), 0))
}

// setQuota stands for a limit in the spec, under which the container would be slow to start.
func (l *workload) setQuota(t *testing.T, microseconds string) {
	t.Helper()
	if testbed.IsCgroupV2() {
		l.write(t, "cpu.max", microseconds)
	} else {
		l.write(t, "cpu.cfs_quota_us", microseconds)
	}
}

func (l *workload) processes(t *testing.T) (pids []int) {
	t.Helper()
	list, err := os.ReadFile(filepath.Join(filepath.Dir(l.cgroup.File("cpu.stat")), "cgroup.procs"))
	check.Must(t, err)
	for field := range strings.FieldsSeq(string(list)) {
		pid, err := strconv.Atoi(field)
		check.Must(t, err)
		if pid > 0 { // Those of other PID namespaces are listed as 0.
			pids = append(pids, pid)
		}
	}
	return pids
}

// move sends the processes to CPUs 0 and 1 by turns.
func (l *workload) move(t *testing.T) {
	t.Helper()
	l.moves++
	for i, pid := range l.processes(t) {
		var cpus unix.CPUSet
		cpus.Set((l.moves + i) % 2)
		check.Must(t, unix.SchedSetaffinity(pid, &cpus))
	}
}
