//go:build e2e

package cpu

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// replugLastCPU leaves the node's cgroups as if that CPU had gone offline and come back.
// Cgroup v2 keeps no trace of that.
func (n staticNode) replugLastCPU(t *testing.T) {
	t.Helper()
	if testbed.IsCgroupV2() {
		return
	}
	var files []string
	kubepods := filepath.Dir(n.QOSCgroup(v1.PodQOSGuaranteed).File("cpuset.cpus"))
	check.Must(t, filepath.WalkDir(kubepods, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			files = append(files, filepath.Join(path, "cpuset.cpus"))
		}
		return err
	}))
	for _, file := range slices.Backward(files) { // A parent can't have less than its children.
		check.Must(t, os.WriteFile(file, []byte(n.reserved.String()), 0))
	}
}

func TestCPUThatComesBackIsUsed(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "on cgroup v1 the kubelet leaves kubepods without the CPU")
	node := newStaticNode(t, false)
	shared := node.CreatePod(t, testbed.NewPod("shared", testbed.Idle("main")))
	shared.WaitReady(t)
	node.StopAgent(t)
	node.replugLastCPU(t)
	node.StartAgent(t)
	waitCPUs(t, shared, node.all)

	owner := node.CreatePod(t, testbed.NewPod("owner", withOneCPU(testbed.Idle("main"))))
	requireNoRestart(t, shared, owner)
	waitCPUs(t, owner, node.last)
}
