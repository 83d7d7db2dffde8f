//go:build e2e

package security

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// ownUsers is a pod with a user namespace, whose container ends when /data/exit appears.
func ownUsers(name string) *v1.Pod {
	main := testbed.Shell("main", "trap exit TERM; until rm /data/exit 2>/dev/null; do sleep 0.2; done")
	main.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}}
	pod := testbed.NewPod(name, main)
	pod.Spec.HostUsers = new(false)
	pod.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
	return pod
}

type idBlock struct{ First, Count uint64 }

// blockOf returns the host's IDs that a container has, as the kernel tells it.
func blockOf(t *testing.T, pod *testbed.Pod) idBlock {
	t.Helper()
	var users, groups idBlock
	maps := strings.Join(strings.Fields(pod.Exec(t, "main", "cat /proc/self/uid_map /proc/self/gid_map")), " ")
	_, err := fmt.Sscanf(maps, "0 %d %d 0 %d %d", &users.First, &users.Count, &groups.First, &groups.Count)
	check.Must(t, err)
	if users != groups || users.First < 65536 || users.First%users.Count != 0 {
		t.Errorf("pod %s has the maps %s", pod, maps)
	}
	return users
}

func TestUserNamespace(t *testing.T) {
	t.Parallel()
	node, dir := testbed.SharedNode(t), testbed.HostDir(t)
	spec := ownUsers("first")
	spec.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(2000))}
	testbed.MountHostDir(spec, "host", dir)
	first, second := node.CreatePod(t, spec), node.CreatePod(t, ownUsers("second"))
	first.WaitReady(t)
	second.WaitReady(t)
	if a, b := blockOf(t, first), blockOf(t, second); a == b || a.Count != 65536 {
		t.Errorf("the pods have %+v and %+v", a, b)
	}

	first.Expect(t, "main", testbed.Outputs{
		"id -u": "0",
		"touch /data/file; stat -c %u:%g /data/file":                            "0:2000",
		"stat -Lc %u:%g /var/run/secrets/kubernetes.io/serviceaccount/token":    "0:2000",
		"stat -c %u /etc/hosts /dev/termination-log":                            "0 0",
		"touch /host/file; chown 7:8 /host/file; stat -c %u:%g /host/file /bin": "7:8 0:0",
	})
	var stat syscall.Stat_t
	check.Must(t, syscall.Stat(filepath.Join(dir, "file"), &stat))
	check.Equal(t, "the owner on the host", []uint32{stat.Uid, stat.Gid}, []uint32{7, 8})

	first.Delete(t)
	first.WaitGone(t)
	testbed.Eventually(t, "the IDs to be free", func(context.Context) error {
		if _, err := os.Stat(filepath.Join(node.RootDir, "pods", string(first.UID), "userns")); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("their record gives %w", err)
		}
		return nil
	})
}

func TestIDsOutliveEveryChangeOfAgent(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	blocks := map[*testbed.Pod]idBlock{}
	add := func(name string) *testbed.Pod {
		pod := node.CreatePod(t, ownUsers(name))
		pod.WaitReady(t)
		blocks[pod] = blockOf(t, pod)
		return pod
	}
	// Only a new container shows what the running agent takes the pod's IDs to be.
	restart := func(pod *testbed.Pod) {
		t.Helper()
		before := testbed.ContainerStatus(pod.WaitReady(t), "main").RestartCount
		testbed.WriteFile(t, filepath.Join(node.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~empty-dir/data/exit"), "")
		pod.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount == before+1 && s.Ready })
		check.Equal(t, "the IDs of "+pod.Name, blockOf(t, pod), blocks[pod])
	}

	node.StartKubelet(t)
	kubelets := add("kubelets")
	node.StopAgent(t)
	node.StartAgent(t)
	restart(kubelets)
	ours, damaged := add("ours"), add("damaged")
	node.StopAgent(t)
	node.StartKubelet(t)
	restart(ours)

	node.StopAgent(t)
	testbed.WriteFile(t, filepath.Join(node.RootDir, "pods", string(damaged.UID), "userns"), "{")
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.UserNamespaces = &kubeletconfig.UserNamespaces{IDsPerPod: new(int64(1 << 20))}
	})
	node.StartAgent(t)
	restart(damaged)
	check.Equal(t, "the IDs of a new pod", blocks[add("wide")].Count, 1<<20)
}

func TestDefaultPodSysctls(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "kubelet 1.34 has no such setting")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.DefaultPodSysctls = map[string]string{"net.ipv4.tcp_fin_timeout": "17", "net.core.somaxconn": "777", "kernel.msgmax": "4000"}
	}})
	const read = "cd /proc/sys; cat net/ipv4/tcp_fin_timeout net/core/somaxconn"
	hosts, err := node.Command("sh", "-c", read)
	check.Must(t, err)

	own, shared := testbed.NewPod("own", testbed.Idle("main")), testbed.NewPod("shared", testbed.Idle("main"))
	own.Spec.SecurityContext = &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: "net.ipv4.tcp_fin_timeout", Value: "18"}}}
	shared.Spec.HostNetwork = true
	for spec, want := range map[*v1.Pod]string{own: "18 777", shared: strings.Join(strings.Fields(hosts), " ")} {
		pod := node.CreatePod(t, spec)
		pod.WaitReady(t)
		pod.Expect(t, "main", testbed.Outputs{read: want, "cat /proc/sys/kernel/msgmax": "4000"})
	}
}
