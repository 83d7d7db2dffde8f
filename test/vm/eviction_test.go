//go:build e2e

package vm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/node/eviction"
	"github.com/nodekit/nodekit/test/testbed"
)

// It is not parallel, since the thresholds are on the whole machine's memory and disk.
func TestMachineRunsShort(t *testing.T) {
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	spec := testbed.NewPod("bystander", testbed.Sized(testbed.Idle("main"), "memory=50Mi,ephemeral-storage=10Mi", ""))
	bystander := node.CreatePod(t, spec)
	bystander.WaitReady(t)

	var summary statsapi.Summary
	testbed.Eventually(t, "the node's figures", func(context.Context) error {
		response, err := node.HTTPClient(t, "admin", "system:masters").Get(node.URL() + "/stats/summary")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return json.NewDecoder(response.Body).Decode(&summary)
	})
	t.Run("OOM kill", func(t *testing.T) { checkMachineWideKill(t, node) })

	const margin = 300 << 20
	node.StopAgent(t)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionHard = map[string]string{
			"memory.available": fmt.Sprint(*summary.Node.Memory.AvailableBytes - margin),
			"nodefs.available": fmt.Sprint(*summary.Node.Fs.AvailableBytes - margin),
		}
		c.EvictionPressureTransitionPeriod.Duration = time.Hour
	})
	node.StartAgent(t)

	// Memory is first, because a node under disk pressure admits nothing.
	for _, shortage := range []struct {
		resource, script string
		condition        v1.NodeConditionType
	}{
		{"memory", "dd if=/dev/zero bs=500M count=1 | sleep 3600", v1.NodeMemoryPressure},
		{"ephemeral-storage", "fallocate -l 500M /scratch/f; sleep 3600", v1.NodeDiskPressure},
	} {
		spec := testbed.NewPod(shortage.resource, testbed.Sized(testbed.Shell("main", shortage.script), "memory=10Mi", ""))
		spec.Spec.Volumes = []v1.Volume{{Name: "scratch"}}
		spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}}
		status := node.CreatePod(t, spec).WaitPhase(t, v1.PodFailed).Status
		if status.Reason != "Evicted" || !strings.HasPrefix(status.Message, "The node was low on resource: "+shortage.resource) {
			t.Errorf("the %s hog failed with %s: %s", shortage.resource, status.Reason, status.Message)
		}
		node.Wait(t, "under "+string(shortage.condition), func(n *v1.Node) bool {
			return slices.ContainsFunc(n.Status.Conditions, func(c v1.NodeCondition) bool {
				return c.Type == shortage.condition && c.Status == v1.ConditionTrue
			})
		})
	}
	if slices.ContainsFunc(bystander.Events(t), func(e v1.Event) bool { return e.Reason == "Evicted" }) {
		t.Error("a pod within its requests was evicted")
	}
}

// Each of the two ways in which cgroup v2 reports a shortage works without the other.
func TestKernelReportsAShortage(t *testing.T) {
	t.Parallel()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	root := testbed.NewRuntime(t, "").CgroupRoot
	check(os.WriteFile(filepath.Join("/sys/fs/cgroup", root, "cgroup.subtree_control"), []byte("+memory"), 0))

	// The parent has no PSI, and the child no limit of its own.
	for way, watched := range map[string]string{"limit": ".", "stall": "child"} {
		// Each has its own cgroups, because the kernel may report a shortage a little after it has ended.
		dir, cgroup := filepath.Join("/sys/fs/cgroup", root, way), filepath.Join(root, way, watched)
		check(os.MkdirAll(dir+"/child", 0o755))
		check(os.WriteFile(dir+"/memory.max", []byte("8M"), 0))
		check(os.WriteFile(dir+"/cgroup.pressure", []byte("0"), 0))
		// Reading a hole fills the page cache, which the kernel can always take back.
		sparse := filepath.Join(t.TempDir(), "sparse")
		check(os.WriteFile(sparse, nil, 0o600))
		check(os.Truncate(sparse, 64<<20))

		notifier := eviction.CgroupNotifier{Cgroup: cgroup}
		quiet, cancel := context.WithTimeout(t.Context(), time.Second)
		if err := notifier.WaitForShortage(quiet, 1<<40); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with nothing running in %s, got %v", cgroup, err)
		}
		cancel()

		result := make(chan error, 1)
		go func() { result <- notifier.WaitForShortage(t.Context(), 1<<40) }()
		testbed.Eventually(t, "a report of the "+way, func(context.Context) error {
			check(exec.Command("sh", "-ec", `echo $$ >"$0/child/cgroup.procs"; cat "$1" >/dev/null`, dir, sparse).Run())
			select {
			case err := <-result:
				check(err)
				return nil
			default:
				return errors.New("there was none")
			}
		})
	}
}
