//go:build e2e

package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// The host may lack NFS, and the capability to grow a mounted file system.
func TestVolumes(t *testing.T) {
	t.Parallel()
	cluster := testbed.SharedCluster(t)
	node := cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) { c.SyncFrequency.Duration = 5 * time.Second }})
	t.Run("NFS", func(t *testing.T) { testNFS(t, node) })
	t.Run("ext4 grows", func(t *testing.T) { testExpansion(t, node) })
}

// startNFSServer exports a new directory as "/", on the node's loopback interface.
func startNFSServer(t *testing.T, node *testbed.Node) (dir string) {
	dir = testbed.HostDir(t)
	check.Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	_, err := node.Command("sh", "-ec", `
		modprobe -a nfsd nfsv4
		mount -t nfsd nfsd /proc/fs/nfsd
		mkdir -p /var/lib/nfs/v4recovery
		touch /var/lib/nfs/etab
		exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check "127.0.0.1:$0"
		rpc.nfsd --host 127.0.0.1 --no-nfs-version 3 --grace-time 10 1`, dir)
	check.Must(t, err)
	t.Cleanup(func() {
		_, err := node.Command("sh", "-ec", "rpc.nfsd 0; umount /proc/fs/nfsd")
		check.Must(t, err)
	})
	node.StartDaemon(t, "mountd", "rpc.mountd", "--foreground", "--no-nfs-version", "3")
	return dir
}

func testNFS(t *testing.T, node *testbed.Node) {
	exported := startNFSServer(t, node)
	testbed.WriteFile(t, filepath.Join(exported, "inline/file"), "served")
	pv := binddriver.Claim(t, node.Cluster, "", "claimed", func(pv *v1.PersistentVolume) {
		pv.Spec.CSI, pv.Spec.NFS = nil, &v1.NFSVolumeSource{Server: "127.0.0.1", Path: "/"}
		pv.Spec.MountOptions = []string{"vers=4.1"}
	})
	spec := testbed.NewPod("nfs", testbed.Shell("main", "cp /inline/file /claimed/copy; touch /inline/new; grep ' /claimed nfs4 .*vers=4.1' /proc/mounts"))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	binddriver.Mount(binddriver.Mount(spec, "claimed"), "inline")
	spec.Spec.Volumes[1].VolumeSource = v1.VolumeSource{NFS: &v1.NFSVolumeSource{Server: "127.0.0.1", Path: "/inline", ReadOnly: true}}
	pod := node.CreatePod(t, spec)
	pod.WaitPhase(t, v1.PodSucceeded)
	pod.Delete(t)
	pod.WaitGone(t)

	check.Equal(t, "the server's files", testbed.GuestShell(t, "cd "+exported+"; echo $(cat copy) $(ls inline)"), "served file")
	testbed.Eventually(t, "the volume to be unmounted", func(context.Context) error {
		if _, err := os.Stat(filepath.Join(node.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~nfs", pv.Name)); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("its directory gives %w", err)
		}
		return nil
	})
}

func testExpansion(t *testing.T, node *testbed.Node) {
	storage := node.Cluster.Client.StorageV1()
	testbed.Create(t, storage.CSIDrivers(), &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: testbed.LoopDriverName}, Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)},
	})
	class := testbed.Create(t, storage.StorageClasses(), testbed.LoopStorageClass("loop"))
	driver := testbed.StartLoopDriver(t, node, "")
	driver.StartResizer(t)
	made := driver.CreateVolume(t, "16Mi", v1.PersistentVolumeFilesystem)
	pv := binddriver.Claim(t, node.Cluster, "", "data", func(pv *v1.PersistentVolume) { pv.Spec.CSI, pv.Spec.StorageClassName = made.Spec.CSI, class.Name })
	pod := node.CreatePod(t, binddriver.Mount(testbed.NewPod("grows", testbed.Idle("main")), "data"))
	pod.WaitReady(t)
	mebibytes := func() uint64 {
		var stat unix.Statfs_t
		check.Must(t, unix.Statfs(filepath.Join(node.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~csi", pv.Name, "mount"), &stat))
		return stat.Blocks * uint64(stat.Bsize) >> 20
	}
	before := mebibytes()

	_, err := node.Cluster.Client.CoreV1().PersistentVolumeClaims(pod.Namespace).Patch(t.Context(), "data", "application/merge-patch+json",
		[]byte(`{"spec": {"resources": {"requests": {"storage": "64Mi"}}}}`), metav1.PatchOptions{})
	check.Must(t, err)
	pod.WaitEvent(t, "FileSystemResizeSuccessful")
	if after := mebibytes(); before > 16 || after < 48 {
		t.Errorf("the file system has gone from %d MiB to %d", before, after)
	}
	pod.Delete(t)
	pod.WaitGone(t)
	testbed.Eventually(t, "the volume to be unstaged", func(context.Context) error {
		if staged, _ := filepath.Glob(filepath.Join(node.RootDir, "plugins/kubernetes.io/csi/*/*/globalmount")); len(staged) > 0 {
			return fmt.Errorf("%s is still there", staged[0])
		}
		return nil
	})
}
