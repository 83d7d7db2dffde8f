//go:build e2e

package volume

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/mounts"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// These tests mount, and so run in the test bed's mount namespace.
func TestMain(m *testing.M) { testbed.Main(m) }

func newMountingRig(t *testing.T, options Options) *rig {
	r := newRig(t, options)
	r.mountMemory = mountMemory
	return r
}

func mountCount(t *testing.T, dir string) int {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	check.Must(t, err)
	return len(mounts)
}

func TestSubPathWhileALinkIsSwappedInAndOut(t *testing.T) {
	r, pod, outside := newMountingRig(t, Options{}), podWith(diskVolume), t.TempDir()
	dir := r.start(pod)[0].HostPath
	write(t, filepath.Join(dir, "a/b/mark"), "inside")
	write(t, filepath.Join(outside, "b/mark"), "outside")
	check.Must(t, os.Symlink(outside, filepath.Join(dir, "link")))
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = "a/b"

	ctx, stop := context.WithCancel(t.Context())
	var container sync.WaitGroup
	defer container.Wait()
	defer stop()
	container.Go(func() {
		for ctx.Err() == nil {
			_ = unix.Renameat2(unix.AT_FDCWD, dir+"/a", unix.AT_FDCWD, dir+"/link", unix.RENAME_EXCHANGE)
		}
	})
	for mounted, refused := 0, 0; mounted < 100 || refused < 100; {
		given, err := r.configure(pod)
		if err != nil {
			refused++
			continue
		}
		mounted++
		got := read(given[0].HostPath, "mark")
		check.Must(t, mounts.UnmountAll(given[0].HostPath))
		if got != "inside" {
			t.Fatalf("the mount shows %q", got)
		}
	}
}

func TestSubPathIsRenewedOnlyIfItsFileWasReplaced(t *testing.T) {
	r, pod := newMountingRig(t, Options{}), podWith(secretVolume)
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = "key"
	target := r.start(pod)[0].HostPath
	r.start(pod)
	check.Equal(t, "mounts", mountCount(t, r.path("")), 2)

	r = newMountingRig(t, Options{RootDir: r.opts.RootDir})
	r.set("second", false)
	check.Must(t, r.prepare(pod))
	check.Equal(t, "the running container's file", read(target), "first")
	r.start(pod)
	check.Equal(t, "the next container's file", read(target), "second")
	check.Equal(t, "mounts", mountCount(t, r.path("")), 2)
	check.Must(t, r.cleanUp())
}

func TestBrokenSubPathIsReplaced(t *testing.T) {
	r, pod := newMountingRig(t, Options{}), podWith(diskVolume)
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = "part"
	target := r.start(pod)[0].HostPath
	write(t, filepath.Join(target, "file"), "kept")

	// This is what remains when the volume was on FUSE, and its daemon was restarted.
	check.Must(t, mounts.UnmountAll(target))
	daemon, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	check.Must(t, err)
	err = mounts.Mount("dead", target, "fuse", 0, "rootmode=40000,user_id=0,group_id=0,fd="+strconv.Itoa(daemon))
	check.Must(t, errors.Join(err, unix.Close(daemon)))
	defer func() { check.Must(t, r.cleanUp()) }()

	r.start(pod)
	check.Equal(t, "file", read(target, "file"), "kept")
}

func TestMemoryIsMountedAgainAfterAReboot(t *testing.T) {
	r, pod := newMountingRig(t, Options{}), podWith(secretVolume)
	dir := r.start(pod)[0].HostPath
	check.Must(t, mounts.UnmountAll(dir))
	check.Equal(t, "what reached the disk", names(t, dir), nil)

	r = newMountingRig(t, Options{RootDir: r.opts.RootDir})
	r.start(pod)
	check.Equal(t, "file", read(dir, "key"), "first")
	check.Equal(t, "mounts", mountCount(t, dir), 1)
	check.Must(t, r.cleanUp())
}

func TestHugePages(t *testing.T) {
	r, pod := newMountingRig(t, Options{}), podWith(v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumHugePages}})
	pod.Spec.Containers[0].Resources.Requests = v1.ResourceList{"hugepages-2Mi": resource.MustParse("2Mi")}
	var stat unix.Statfs_t
	check.Must(t, unix.Statfs(r.start(pod)[0].HostPath, &stat))
	if uint32(stat.Type) != unix.HUGETLBFS_MAGIC || stat.Bsize != 2<<20 {
		t.Errorf("the file system has the type %#x and blocks of %d bytes", stat.Type, stat.Bsize)
	}
	check.Must(t, r.cleanUp())
}

func TestLocalVolumeKeepsTheGroupOfThePodThatHasIt(t *testing.T) {
	dir := t.TempDir()
	write(t, filepath.Join(dir, "file"), "kept")
	claim, bound := boundClaim(v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: dir}})
	bound.Spec.MountOptions = []string{"noexec"}
	r := newMountingRig(t, Options{Client: fake.NewSimpleClientset(claim, bound).CoreV1()})
	first, second := podWith(claimVolume, claimVolume), podWith(claimVolume)
	first.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(7))}
	second.UID, second.Spec.SecurityContext = "2", &v1.PodSecurityContext{FSGroup: new(int64(8))}
	var mounted unix.Statfs_t
	check.Must(t, unix.Statfs(r.start(first)[0].HostPath, &mounted))
	check.Equal(t, "noexec", mounted.Flags&unix.ST_NOEXEC != 0, true)
	r.start(second)
	check.Equal(t, "mounts", mountCount(t, r.opts.RootDir), 2)

	check.Must(t, errors.Join(r.cleanUp(), r.CleanUpPod(t.Context(), nodekit.EndArgs{UID: second.UID})))
	var stat unix.Stat_t
	check.Must(t, unix.Stat(filepath.Join(dir, "file"), &stat))
	check.Equal(t, "group", stat.Gid, 7)
}

func TestInterruptedLocalMountGetsItsOptions(t *testing.T) {
	dir := t.TempDir()
	claim, bound := boundClaim(v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: dir}})
	bound.Spec.MountOptions = []string{"ro"}
	r := newMountingRig(t, Options{Client: fake.NewSimpleClientset(claim, bound).CoreV1()})
	target := r.path("volumes/kubernetes.io~local-volume/disk")
	check.Must(t, errors.Join(makeDirs(target), mounts.Mount(dir, target, "", unix.MS_BIND, "")))

	r.start(podWith(claimVolume))
	wantError(t, os.Mkdir(filepath.Join(target, "new"), 0o700), "read-only file system")
	check.Equal(t, "mounts", mountCount(t, r.opts.RootDir), 1)
	check.Must(t, r.cleanUp())
}

func TestCleanUpWaitsForForeignMounts(t *testing.T) {
	for name, c := range map[string]struct {
		target string // within the pod's directory
		isFile bool
		// link is a raw block volume's entry in the pod's directory, and to is where that leads.
		link, to string
		// keepsRecords says that a kubelet could still release the volume.
		keepsRecords bool
		// isOwn is a kind that the manager makes itself, and so removes.
		isOwn bool
	}{
		"CSI":                   {target: "volumes/kubernetes.io~csi/pv/mount", keepsRecords: true},
		"iSCSI":                 {target: "volumes/kubernetes.io~iscsi/pv", keepsRecords: true},
		"NFS":                   {target: "volumes/kubernetes.io~nfs/pv", isOwn: true},
		"CSI block device":      {target: "../../plugins/csi/publish/1", isFile: true, link: "kubernetes.io~csi/pv", to: "../../plugins/csi/publish/1", keepsRecords: true},
		"local block device":    {target: "../../plugins/kubernetes.io~local-volume/volumeDevices/pv/1", isFile: true, link: "kubernetes.io~local-volume/pv", to: "../../device", isOwn: true},
		"within an emptyDir":    {target: "volumes/kubernetes.io~empty-dir/v0/a/b"},
		"a file in an emptyDir": {target: "volumes/kubernetes.io~empty-dir/v0/file", isFile: true},
		"anywhere else":         {target: "containers/main"},
	} {
		t.Run(name, func(t *testing.T) {
			r, source := newMountingRig(t, Options{}), t.TempDir()
			r.start(podWith(diskVolume, secretVolume))
			data, target, record := filepath.Join(source, "data"), r.path(c.target), r.path("volumes/kubernetes.io~csi/pv/vol_data.json")
			write(t, data, "kept")
			write(t, record, "{}")
			if c.isFile {
				source = data
				write(t, target, "")
			} else {
				check.Must(t, makeDirs(target))
			}
			if link := r.path("volumeDevices/" + c.link); c.link != "" {
				check.Must(t, errors.Join(makeDirs(filepath.Dir(link)), os.Symlink(r.path(c.to), link)))
			}
			check.Must(t, mounts.Mount(source, target, "", unix.MS_BIND, ""))

			if !c.isOwn {
				for range 2 {
					wantError(t, r.cleanUp(), strconv.Quote(target)+" is still mounted")
				}
				check.Equal(t, "mounts, of which the secret's must be gone", mountCount(t, r.opts.RootDir), 1)
				if c.keepsRecords {
					check.Equal(t, "the kubelet's record", read(record), "{}")
				}
				check.Must(t, mounts.UnmountAll(target))
			}
			check.Must(t, r.cleanUp())
			check.Equal(t, "mounts", mountCount(t, r.opts.RootDir), 0)
			check.Equal(t, "pods", names(t, r.path("..")), nil)
			check.Equal(t, "the data", read(data), "kept")
		})
	}
}

func TestOnlyAWritableLocalVolumeIsRelabelled(t *testing.T) {
	for _, readOnly := range []bool{false, true} {
		claim, bound := boundClaim(v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: t.TempDir()}})
		pod := podWith(v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data", ReadOnly: readOnly}})
		r := newMountingRig(t, Options{Client: fake.NewSimpleClientset(claim, bound).CoreV1()})
		check.Equal(t, "whether it is relabelled", r.start(pod)[0].SELinuxRelabel, !readOnly)
		check.Must(t, r.cleanUp())
	}
}
