//go:build e2e

package storage

import (
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// The host's kernel may have no quotas.
func TestProjectQuotaCountsDeletedFiles(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet needs xfs_quota")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.FeatureGates["LocalStorageCapacityIsolationFSQuotaMonitoring"] = true
	}})
	image := filepath.Join(filepath.Dir(node.RootDir), "root.ext4")
	testbed.GuestShell(t, "modprobe quota_v2; mkfs.ext4 -q -O quota,project "+image+" 200M; mkdir -p "+node.RootDir+"; mount -o loop,prjquota "+image+" "+node.RootDir)
	node.StartAgent(t)

	create := func(name, size string) *testbed.Pod {
		spec := testbed.NewPod(name, testbed.Shell("main", "exec 3>/data/hidden; rm /data/hidden; head -c "+size+" /dev/zero >&3; "+testbed.IdleScript))
		// The guest's kernel can't map the IDs of a tmpfs.
		spec.Spec.HostUsers, spec.Spec.AutomountServiceAccountToken = new(false), new(false)
		spec.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("4Mi"))}}}}
		spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}}
		return node.CreatePod(t, spec)
	}
	modest := create("modest", "3000000")
	modest.WaitReady(t)
	status := create("greedy", "6000000").WaitPhase(t, v1.PodFailed).Status
	check.Contains(t, "the message", status.Message, `Usage of EmptyDir volume "data" exceeds the limit`)
	check.Equal(t, "the other pod", testbed.IsReady(modest.Get(t)), true)
}
