package stats_test

import (
	"context"
	"errors"
	"iter"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func emptyDir(name string, medium v1.StorageMedium) v1.Volume {
	return v1.Volume{Name: name, VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: medium}}}
}

const emptyDirs = "root/pods/uid/volumes/kubernetes.io~empty-dir"

// blocks is the space that some files take.
func (m *machine) blocks(dir string, names ...string) (bytes uint64) {
	for _, name := range names {
		var stat syscall.Stat_t
		check.Must(m.t, syscall.Lstat(filepath.Join(m.dir, dir, name), &stat))
		bytes += uint64(stat.Blocks) * 512
	}
	return bytes
}

func TestPodStorage(t *testing.T) {
	m := newMachine(t, v2Systemd)
	hostPath := v1.Volume{Name: "host", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: m.dir}}}
	pod, id := m.addPod(strings.Repeat("w", 253), "uid", emptyDir("disk", ""), emptyDir("memory", v1.StorageMediumMemory), emptyDir("unmounted", ""), emptyDir("..", ""), hostPath)
	data := strings.Repeat("x", 100_000)
	m.write(emptyDirs, map[string]string{"disk/sub/file": data, "disk/sparse": "", "memory/file": data})
	logDir := "logs/ns_" + strings.Repeat("w", 248) + "_uid"
	m.write(logDir, map[string]string{"main/0.log": data, "setup/0.log": data})
	m.write("logs", map[string]string{"ns_web_other/main/0.log": data})
	m.write("root/pods/uid", map[string]string{"etc-hosts": "12345", "containers/main/0": data})
	disk := filepath.Join(m.dir, emptyDirs, "disk")
	check.Must(t, errors.Join(os.Link(disk+"/sub/file", disk+"/again"), os.Symlink(m.dir, disk+"/out"), os.Truncate(disk+"/sparse", 1<<30)))
	check.Must(t, m.runtime.SetContainerStats(id, &runtimeapi.ContainerStats{WritableLayer: &runtimeapi.FilesystemUsage{
		Timestamp: 7e9, FsId: &runtimeapi.FilesystemIdentifier{Mountpoint: "/no/such/directory"}, UsedBytes: &runtimeapi.UInt64Value{Value: 1e6},
	}}))

	got, err := m.PodStorage(t.Context(), pod)
	check.Must(t, err)
	onDisk, logs := m.blocks(emptyDirs+"/disk", ".", "sub", "sub/file", "out", "sparse"), m.blocks(logDir, "main", "main/0.log")
	logs += m.blocks("root/pods/uid/containers", "main", "main/0")
	volumes := map[string][2]uint64{}
	for _, volume := range got.VolumeStats {
		volumes[volume.Name] = [2]uint64{*volume.UsedBytes, *volume.InodesUsed}
	}
	check.Equal(t, "volumes' bytes and inodes", volumes, map[string][2]uint64{"disk": {onDisk, 5}, "memory": {m.blocks(emptyDirs+"/memory", ".", "file"), 2}})
	check.Equal(t, "logs", *got.Containers[0].Logs.UsedBytes, logs)
	check.Equal(t, "the writable layer's time", got.Containers[0].Rootfs.Time.Unix(), 7)
	rest := onDisk + logs + m.blocks(logDir, "setup", "setup/0.log") + m.blocks("root/pods/uid", "etc-hosts")
	check.Equal(t, "ephemeral storage", *got.EphemeralStorage.UsedBytes, rest+1e6)

	m.runtime.Down()
	if got, err = m.PodStorage(t.Context(), pod); err == nil || got.Containers[0].Rootfs != nil || *got.EphemeralStorage.UsedBytes != rest {
		t.Errorf("without the runtime: got %+v, %v; want the rest and an error", got, err)
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := m.PodStorage(cancelled, pod); err == nil || !strings.Contains(err.Error(), disk+": context canceled") {
		t.Errorf("got %v, want a walk that was cut short", err)
	}
}

// unlistable fails the test if all pods are asked for.
type unlistable struct {
	stats.Pods
	t *testing.T
}

func (u unlistable) All() iter.Seq[*nodekit.PodSnapshot] {
	u.t.Error("all pods were listed")
	return u.Pods.All()
}

// Eviction measures every pod in turn, which would otherwise be quadratic.
func TestPodStorageLooksAtNoOtherPod(t *testing.T) {
	m := newMachine(t, v2Systemd)
	pod, _ := m.addPod("web", "uid")
	// Only a search of the directory would find the first and the last.
	m.write("logs", map[string]string{"ns_a_uid/main/0.log": "", "ns_web_uid/main/0.log": "", "ns_web_uid/main/1.log": "", "ns_z_uid/main/0.log": ""})
	critest.Before(m.runtime, func(_ context.Context, request *runtimeapi.StreamContainerStatsRequest) error {
		check.Equal(t, "the runtime's filter", request.GetFilter().GetLabelSelector(), map[string]string{"io.kubernetes.pod.uid": "uid"})
		return nil
	})
	provider, err := stats.New("node-1", unlistable{m.pods, t}, m.runtime.Client(), stats.Options{
		RootDir: filepath.Join(m.dir, "root"), PodLogsDir: filepath.Join(m.dir, "logs"), ProcMount: filepath.Join(m.dir, "proc"),
	})
	check.Must(t, err)
	got, err := provider.PodStorage(t.Context(), pod)
	check.Must(t, err)
	check.Equal(t, "inodes", *got.EphemeralStorage.InodesUsed, 3)
	check.Equal(t, "calls of the runtime", m.runtime.Calls("StreamContainerStats"), 1)
}

func TestFilesBeyondTheLongestPathCount(t *testing.T) {
	m := newMachine(t, v2Systemd)
	pod, _ := m.addPod("web", "uid", emptyDir("disk", ""))
	m.write(emptyDirs, map[string]string{"disk/empty": ""})
	root, err := os.OpenRoot(filepath.Join(m.dir, emptyDirs, "disk"))
	check.Must(t, err)
	defer root.Close()
	check.Must(t, root.MkdirAll(strings.Repeat(strings.Repeat("d", 200)+"/", 30), 0o755))
	got, err := m.PodStorage(t.Context(), pod)
	check.Must(t, err)
	check.Equal(t, "inodes", *got.VolumeStats[0].InodesUsed, 32)
}

func TestRuntimeStorage(t *testing.T) {
	m := newMachine(t, v2Systemd)
	using := func(bytes uint64) []*runtimeapi.FilesystemUsage {
		return []*runtimeapi.FilesystemUsage{{FsId: &runtimeapi.FilesystemIdentifier{Mountpoint: m.dir}, UsedBytes: &runtimeapi.UInt64Value{Value: bytes}}}
	}
	for want, info := range map[[2]uint64]*runtimeapi.ImageFsInfoResponse{
		{1, 1}: {ImageFilesystems: using(1)},
		{1, 2}: {ImageFilesystems: using(1), ContainerFilesystems: using(2)},
	} {
		m.runtime.SetImageFsInfo(info)
		got, err := m.NodeStorage(t.Context())
		check.Must(t, err)
		check.Equal(t, "bytes used", [2]uint64{*got.Runtime.ImageFs.UsedBytes, *got.Runtime.ContainerFs.UsedBytes}, want)
		check.Equal(t, "a known capacity", got.Runtime.ImageFs.CapacityBytes != nil, true)
	}
	m.runtime.SetImageFsInfo(&runtimeapi.ImageFsInfoResponse{})
	if _, err := m.NodeStorage(t.Context()); err == nil {
		t.Error("no filesystems, and no error")
	}
}
