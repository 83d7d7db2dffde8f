//go:build e2e

package eviction

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// shareOneDisk puts the agent's and the runtime's files on one filesystem of 128 MiB.
func shareOneDisk(t *testing.T, node *testbed.Node) {
	disk := testbed.HostDir(t)
	check.Must(t, syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=128m"))
	runtimeRoot := filepath.Join(filepath.Dir(strings.TrimPrefix(node.Runtime.Endpoint, "unix://")), "root")
	node.Runtime.Stop(t)
	for _, dir := range []string{runtimeRoot, node.RootDir} {
		onDisk := filepath.Join(disk, filepath.Base(dir))
		check.Must(t, os.MkdirAll(dir, 0o755))
		check.Must(t, exec.Command("cp", "-a", dir, onDisk).Run())
		check.Must(t, syscall.Mount(onDisk, dir, "", syscall.MS_BIND, ""))
	}
	node.Runtime.Start(t)
}

func TestCrashingWriterIsEvictedAlone(t *testing.T) {
	t.Parallel()
	node := newNode(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionHard = map[string]string{"nodefs.available": "72Mi"}
	})
	shareOneDisk(t, node)
	start(t, node)
	var quiet []*testbed.Pod
	for i := range 3 {
		pod := node.CreatePod(t, scratchPod(fmt.Sprint("quiet-", i), fill("/scratch/f", "1"), v1.EmptyDirVolumeSource{}))
		pod.WaitReady(t)
		quiet = append(quiet, pod)
	}

	writer := node.CreatePod(t, testbed.NewPod("writer", testbed.Shell("main", fill("/f", "60")+"; exit 1")))
	waitCondition(t, node, v1.NodeDiskPressure, v1.ConditionTrue)
	waitCondition(t, node, v1.NodeDiskPressure, v1.ConditionFalse)
	t.Log("the writer is", testbed.Summary(writer.Get(t)))
	for _, pod := range quiet {
		wantUnharmed(t, pod)
	}
}

// kubernetes#122224
func TestWhateverAContainerCanWriteIsCounted(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet does not count the termination log, or the files of the runtime")
	node := newNode(t, func(*kubeletconfig.KubeletConfiguration) {})
	start(t, node)
	var pods []*testbed.Pod
	for _, file := range []string{"/dev/termination-log", "/etc/hosts", "/etc/resolv.conf", "/etc/hostname"} {
		main := testbed.Sized(testbed.Shell("main", fill(file, "20")+"; "+testbed.IdleScript), "", "ephemeral-storage=5Mi")
		pods = append(pods, node.CreatePod(t, testbed.NewPod(filepath.Base(file), main)))
	}
	for _, pod := range pods {
		waitEvicted(t, pod, "5Mi", false)
	}
}
