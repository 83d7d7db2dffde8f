//go:build e2e

package volume

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// size prints the type and the bytes of a file system.
func size(path string) string {
	return "stat -f -c %T " + path + "; echo $(($(stat -f -c '%b*%S' " + path + ")))"
}

func TestEmptyDir(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	small := emptyDir(v1.StorageMediumMemory)
	small.EmptyDir.SizeLimit = new(resource.MustParse("1Mi"))
	spec := withInit(podWith("scratch", volumes{"disk": emptyDir(""), "memory": emptyDir(v1.StorageMediumMemory), "small": small},
		v1.VolumeMount{Name: "disk", MountPath: "/read-only", ReadOnly: true},
	), "echo one >/v/disk/file; echo two >/v/memory/file")
	limits := v1.ResourceList{"memory": resource.MustParse("64Mi")}
	spec.Spec.InitContainers[0].Resources.Limits, spec.Spec.Containers[0].Resources.Limits = limits, limits
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	pod.Expect(t, "main", testbed.Outputs{
		"cat /v/disk/file /v/memory/file /read-only/file": "one two one",
		"stat -c '%a %u:%g' /v/disk /v/memory":            "777 0:0 1777 0:0",
		size("/v/memory"):                                 "tmpfs 67108864",
		size("/v/small"):                                  "tmpfs 1048576",
		"touch /read-only/new":                            "touch: /read-only/new: Read-only file system",

		"dd if=/dev/zero of=/v/small/file bs=1M count=2 2>&1 | grep -o 'No space left'": "No space left",
	})
	wantFile(t, podDir(node, pod, "volumes/kubernetes.io~empty-dir/disk/file"), "one\n")

	pod.Update(t, func(p *v1.Pod) { p.Spec.Containers[0].Image = testbed.OtherBusyboxImage })
	pod.WaitContainer(t, "main", "replaced", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.State.Running != nil })
	pod.Expect(t, "main", testbed.Outputs{"cat /v/disk/file /v/memory/file": "one two"})
	pod.Delete(t)
	waitForRemoval(t, node, pod)
}

func TestHostPath(t *testing.T) {
	t.Parallel()
	node, dir := testbed.SharedNode(t), t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	testbed.WriteFile(t, at("file"), "host")
	check.Must(t, unix.Mknod(at("char"), unix.S_IFCHR|0o600, 0)) // No device has these numbers.
	check.Must(t, unix.Mknod(at("block"), unix.S_IFBLK|0o600, 0))
	check.Must(t, os.Symlink("file", at("link")))
	listener, err := net.Listen("unix", at("socket"))
	check.Must(t, err)
	defer listener.Close()

	pod := node.CreatePod(t, podWith("good", volumes{
		"a-any": hostPath(dir, v1.HostPathUnset), "b-dir": hostPath(dir, v1.HostPathDirectory),
		"c-new-dir": hostPath(at("new/dir"), v1.HostPathDirectoryOrCreate), "d-new-file": hostPath(at("new-file"), v1.HostPathFileOrCreate),
		"e-file": hostPath(at("link"), v1.HostPathFile), "f-socket": hostPath(at("socket"), v1.HostPathSocket),
		"g-char": hostPath(at("char"), v1.HostPathCharDev), "h-block": hostPath(at("block"), v1.HostPathBlockDev),
	}))
	wrong := map[*testbed.Pod]string{}
	for _, c := range []struct {
		name, path string
		kind       v1.HostPathType
		noun       string
	}{
		{"absent", "late", v1.HostPathDirectory, "directory"},
		{"not-dir", "file", v1.HostPathDirectoryOrCreate, "directory"},
		{"not-file", "socket", v1.HostPathFile, "file"},
		{"not-socket", "file", v1.HostPathSocket, "socket file"},
		{"not-char", "block", v1.HostPathCharDev, "character device"},
		{"not-block", "char", v1.HostPathBlockDev, "block device"},
	} {
		wrong[node.CreatePod(t, podWith(c.name, volumes{"host": hostPath(at(c.path), c.kind)}))] =
			`MountVolume.SetUp failed for volume "host" : hostPath type check failed: ` + at(c.path) + " is not a " + c.noun
	}

	pod.WaitReady(t)
	pod.Expect(t, "main", testbed.Outputs{
		"stat -c %F, /v/*": "directory, directory, directory, regular empty file, regular file, socket, character special file, block special file,",

		"stat -c %a /v/c-new-dir /v/d-new-file":       "755 644",
		"cat /v/e-file; echo pod >/v/c-new-dir/wrote": "host",
	})
	for waiting, message := range wrong {
		check.Contains(t, "the event", waiting.WaitEvent(t, "FailedMount").Message, message)
		if len(node.Runtime.Sandboxes(t, waiting.UID)) > 0 {
			t.Errorf("%s has a sandbox without its volume", waiting)
		}
	}
	pod.Delete(t)
	waitForRemoval(t, node, pod)
	wantFile(t, at("new/dir/wrote"), "pod\n")
}

func TestMountPropagation(t *testing.T) {
	t.Parallel()
	node, dir := testbed.SharedNode(t), t.TempDir()
	spec := podWith("propagation", volumes{"host": hostPath(dir, v1.HostPathDirectory)},
		v1.VolumeMount{Name: "host", MountPath: "/follows", MountPropagation: new(v1.MountPropagationHostToContainer)},
		v1.VolumeMount{Name: "host", MountPath: "/both", MountPropagation: new(v1.MountPropagationBidirectional)},
	)
	spec.Spec.Containers[0].SecurityContext = &v1.SecurityContext{Privileged: new(true)}
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	mountTmpfs(t, filepath.Join(dir, "late"))
	pod.Expect(t, "main", testbed.Outputs{"ls /v/host/late": "", "ls /follows/late": "mark", "ls /both/late": "mark"})

	t.Cleanup(func() { _ = unix.Unmount(filepath.Join(dir, "out"), unix.MNT_DETACH) })
	pod.Exec(t, "main", `for dir in /both/out /follows/in; do mkdir $dir && mount -t tmpfs tmpfs $dir && printf pod >$dir/mark || exit; done`)
	wantFile(t, filepath.Join(dir, "out/mark"), "pod")
	if _, err := os.Stat(filepath.Join(dir, "in/mark")); err == nil {
		t.Error("a mount reached the host through HostToContainer")
	}
}

func TestRecursiveReadOnly(t *testing.T) {
	t.Parallel()
	node, dir := testbed.SharedNodeOn(t, testbed.Containerd2), t.TempDir()
	mountTmpfs(t, filepath.Join(dir, "inner"))
	pod := node.CreatePod(t, podWith("read-only", volumes{"host": hostPath(dir, v1.HostPathDirectory)},
		v1.VolumeMount{Name: "host", MountPath: "/plain", ReadOnly: true},
		v1.VolumeMount{Name: "host", MountPath: "/enabled", ReadOnly: true, RecursiveReadOnly: new(v1.RecursiveReadOnlyEnabled)},
		v1.VolumeMount{Name: "host", MountPath: "/possible", ReadOnly: true, RecursiveReadOnly: new(v1.RecursiveReadOnlyIfPossible)},
	))
	pod.WaitReady(t)
	pod.Expect(t, "main", testbed.Outputs{
		"touch /plain/new":          "touch: /plain/new: Read-only file system",
		"touch /plain/inner/new":    "",
		"touch /enabled/inner/new":  "touch: /enabled/inner/new: Read-only file system",
		"touch /possible/inner/new": "touch: /possible/inner/new: Read-only file system",
	})
	for _, mount := range testbed.ContainerStatus(pod.Get(t), "main").VolumeMounts {
		shown := mount.RecursiveReadOnly != nil && *mount.RecursiveReadOnly == v1.RecursiveReadOnlyEnabled
		if shown != (mount.MountPath == "/enabled" || mount.MountPath == "/possible") {
			t.Errorf("the status of %s is %v", mount.MountPath, &mount)
		}
	}
}

func TestImageVolume(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNodeOn(t, testbed.Containerd2)
	image := testbed.NewRegistry(t, nil).Push(t, testbed.Image{Name: "data:1", Files: map[string]testbed.File{"/data/file": {Content: "pulled"}}})
	pod := node.CreatePod(t, podWith("image", volumes{"image": {Image: &v1.ImageVolumeSource{Reference: image}}},
		v1.VolumeMount{Name: "image", MountPath: "/part", SubPath: "data"}))
	absent := node.CreatePod(t, podWith("absent", volumes{"image": {Image: &v1.ImageVolumeSource{Reference: "nodekit.test/absent:1", PullPolicy: v1.PullNever}}}))

	pod.WaitReady(t)
	pod.Expect(t, "main", testbed.Outputs{
		"cat /v/image/data/file": "pulled", "cat /part/file": "pulled",
		"touch /v/image/new": "touch: /v/image/new: Read-only file system",
	})
	absent.WaitContainer(t, "main", "waiting for the image", func(s v1.ContainerStatus) bool {
		return s.State.Waiting != nil && s.State.Waiting.Reason == "ErrImageNeverPull"
	})
}

func TestSubPath(t *testing.T) {
	t.Parallel()
	node, dir := testbed.SharedNode(t), t.TempDir()
	publish(t, node, "app", map[string]string{"key": "config"})
	testbed.WriteFile(t, filepath.Join(dir, "part/file"), "host")
	spec := withInit(podWith("parts", volumes{"scratch": emptyDir(""), "config": configMap("app"), "host": hostPath(dir, v1.HostPathDirectory)},
		v1.VolumeMount{Name: "scratch", MountPath: "/made", SubPath: "a/b"},
		v1.VolumeMount{Name: "scratch", MountPath: "/linked", SubPath: "link", ReadOnly: true},
		v1.VolumeMount{Name: "scratch", MountPath: "/expanded", SubPathExpr: "logs/$(POD)"},
		v1.VolumeMount{Name: "config", MountPath: "/etc/app.conf", SubPath: "key"},
		v1.VolumeMount{Name: "host", MountPath: "/host", SubPath: "part"},
	), "cd /v/scratch; mkdir real; printf real >real/file; ln -s real link")
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "POD", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.name"}}}}
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)
	pod.Expect(t, "main", testbed.Outputs{
		"echo x >/made/file; cat /v/scratch/a/b/file":            "x",
		"echo y >/expanded/file; cat /v/scratch/logs/parts/file": "y",
		"stat -c %a /made":  "777",
		"cat /linked/file":  "real",
		"touch /linked/new": "touch: /linked/new: Read-only file system",
		"cat /etc/app.conf": "config",
		"cat /host/file":    "host",
	})
	pod.Delete(t)
	waitForRemoval(t, node, pod)
	wantFile(t, filepath.Join(dir, "part/file"), "host")
}

func TestSubPathStaysInItsVolume(t *testing.T) {
	t.Parallel()
	node, outside := testbed.SharedNode(t), t.TempDir()
	spec := withInit(podWith("outside", volumes{"scratch": emptyDir("")}), "ln -s "+outside+" /v/scratch/absolute; ln -s .. /v/scratch/up")
	spec.Spec.Containers = nil
	for name, mount := range map[string]v1.VolumeMount{
		"absolute": {SubPath: "absolute"}, "below": {SubPath: "absolute/new"}, "up": {SubPath: "up"},
		"dots": {SubPathExpr: "a/$(UP)"}, "rooted": {SubPathExpr: "$(ROOTED)"}, "unset": {SubPathExpr: "a/$(UNSET)"},
	} {
		c := testbed.Idle(name)
		mount.Name, mount.MountPath = "scratch", "/part"
		c.VolumeMounts, c.Env = []v1.VolumeMount{mount}, []v1.EnvVar{{Name: "UP", Value: "../.."}, {Name: "ROOTED", Value: outside}}
		spec.Spec.Containers = append(spec.Spec.Containers, c)
	}
	pod := node.CreatePod(t, spec)
	for _, c := range spec.Spec.Containers {
		pod.WaitContainer(t, c.Name, "refused its mount", func(s v1.ContainerStatus) bool {
			return s.State.Waiting != nil && s.State.Waiting.Reason == "CreateContainerConfigError"
		})
	}
	if entries, err := os.ReadDir(outside); err != nil || len(entries) > 0 {
		t.Errorf("the directory outside the volume holds %v (%v)", entries, err)
	}
}
