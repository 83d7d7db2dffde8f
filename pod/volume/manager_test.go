package volume

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestRefusalsNameTheField(t *testing.T) {
	m, err := New(Options{RootDir: t.TempDir()})
	check.Must(t, err)
	pod := podWith(diskVolume, csiVolume, claimVolume, secretVolume, v1.VolumeSource{Image: &v1.ImageVolumeSource{}},
		projected(v1.VolumeProjection{}, v1.VolumeProjection{ClusterTrustBundle: &v1.ClusterTrustBundleProjection{}}))
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "unused", VolumeSource: csiVolume})
	pod.Spec.InitContainers = []v1.Container{{VolumeDevices: []v1.VolumeDevice{{Name: "v2"}}}}
	refusal, ok := errors.AsType[*nodekit.RefusalError](m.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: pod}))
	if !ok {
		t.Fatal("the pod is not refused")
	}
	check.Equal(t, "fields", strings.Split(strings.ReplaceAll(refusal.Message, " is not supported on this node", ""), "; "), []string{
		"spec.volumes[1].csi", "spec.volumes[2].persistentVolumeClaim", "spec.volumes[3].secret", "spec.volumes[4].image",
		"spec.volumes[5].projected.sources[1].clusterTrustBundle", "spec.initContainers[0].volumeDevices",
	})
	check.Must(t, m.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: podWith(diskVolume)}))
}

func TestVolumesOfAKubeletsPluginsAreRefused(t *testing.T) {
	r, pod := newRig(t, Options{}), podWith(diskVolume, configMapVolume, secretVolume, tokenVolume)
	admit := func(m *rig) error { return m.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: pod}) }
	check.Must(t, admit(r))
	check.Equal(t, "what admission made", names(t, r.opts.RootDir), nil)

	r.start(pod)
	check.Must(t, makeDirs(r.path("volumes/kubernetes.io~local-volume/ssd")))
	check.Must(t, makeDirs(r.path("volumes/kubernetes.io~nfs"))) // A kubelet leaves this when the volume is gone.
	check.Must(t, admit(r))

	write(t, r.path("volumes/kubernetes.io~csi/disk/vol_data.json"), "{}")
	check.Must(t, makeDirs(r.path("volumeDevices/kubernetes.io~csi")))
	check.Must(t, os.Symlink("elsewhere", r.path("volumeDevices/kubernetes.io~csi/raw")))
	refusal, ok := errors.AsType[*nodekit.RefusalError](admit(r))
	if !ok {
		t.Fatal("the pod is not refused")
	}
	check.Equal(t, "problems", strings.Split(refusal.Message, "; "), []string{
		`volume "disk" of plugin "kubernetes.io/csi" is not supported on this node`,
		`volume "raw" of plugin "kubernetes.io/csi" is not supported on this node`,
	})

	check.Must(t, admit(newRig(t, Options{RootDir: r.opts.RootDir, Plugins: map[string]Plugin{"kubernetes.io/csi": &csiPlugin{}}})))
}

func TestPodsTextStaysInItsDirectory(t *testing.T) {
	item := func(path string) v1.VolumeSource {
		return v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "app", Items: []v1.KeyToPath{{Key: "key", Path: path}}}}
	}
	for _, up := range []string{"..", "../../../../../escaped", "a/../../../../../../escaped"} {
		for field, edit := range map[string]func(*v1.Pod, *v1.Container){
			"uid":       func(p *v1.Pod, _ *v1.Container) { p.UID = types.UID(up) },
			"volume":    func(p *v1.Pod, c *v1.Container) { p.Spec.Volumes[0].Name, c.VolumeMounts[0].Name = up, up },
			"container": func(_ *v1.Pod, c *v1.Container) { c.Name, c.VolumeMounts[0].SubPath = up, "part" },
			"subPath":   func(_ *v1.Pod, c *v1.Container) { c.VolumeMounts[0].SubPath = up },
			"variable":  func(_ *v1.Pod, c *v1.Container) { c.VolumeMounts[0].SubPathExpr = "$(UP)" },
			"item":      func(p *v1.Pod, _ *v1.Container) { p.Spec.Volumes[0].VolumeSource = item(up) },
		} {
			outer := t.TempDir()
			r, pod := newRig(t, Options{RootDir: filepath.Join(outer, "a/b/c/root")}), podWith(diskVolume)
			edit(pod, &pod.Spec.Containers[0])
			if _, err := r.configure(pod, nodekit.EnvVar{Name: "UP", Value: up}); err == nil || !strings.Contains(err.Error(), "'..'") && !strings.Contains(err.Error(), "can't be the name") {
				t.Errorf("%s %q gives the error %v", field, up, err)
			}
			check.Must(t, filepath.WalkDir(outer, func(path string, _ fs.DirEntry, err error) error {
				if !strings.HasPrefix(path, r.path("")) && !strings.HasPrefix(r.path(""), path) {
					t.Errorf("%s %q made %s", field, up, path)
				}
				return err
			}))
		}
	}
}

func TestCleanUpOfABadUIDRemovesNothing(t *testing.T) {
	r := newRig(t, Options{})
	r.start(podWith(diskVolume))
	for _, bad := range []types.UID{"", ".", "..", "1/volumes"} {
		check.Must(t, r.CleanUpPod(t.Context(), nodekit.EndArgs{UID: bad}))
	}
	check.Equal(t, "volumes", names(t, r.path("volumes/kubernetes.io~empty-dir")), []string{"v0"})
}

func TestSubPathErrorsHoldNoValue(t *testing.T) {
	r, pod := newRig(t, Options{}), podWith(diskVolume)
	write(t, filepath.Join(r.start(pod)[0].HostPath, "file"), "")
	pod.Spec.Containers[0].VolumeMounts[0].SubPathExpr = "$(KEY)"
	for _, value := range []string{"/hunter2", "file/hunter2", strings.Repeat("hunter2", 100)} {
		if _, err := r.configure(pod, nodekit.EnvVar{Name: "KEY", Value: value}); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the error is %v", err)
		}
	}
	_, err := r.configure(pod, nodekit.EnvVar{Name: "KEY"})
	wantError(t, err, "missing value for KEY")
}

func TestSizeOfMemory(t *testing.T) {
	q := resource.MustParse
	node := &v1.Node{Status: v1.NodeStatus{Allocatable: v1.ResourceList{"memory": q("1000")}}}
	limit := func(name v1.ResourceName, amount string) v1.Container {
		list := v1.ResourceList{name: q(amount)}
		return v1.Container{Resources: v1.ResourceRequirements{Requests: list, Limits: list}}
	}
	m, err := New(Options{Node: func() *v1.Node { return node }})
	check.Must(t, err)
	for name, c := range map[string]struct {
		source     v1.EmptyDirVolumeSource
		containers []v1.Container
		want       memoryFS // Zero means an error.
	}{
		"the node's":        {v1.EmptyDirVolumeSource{Medium: "Memory", SizeLimit: new(q("2000"))}, []v1.Container{limit("memory", "100"), {}}, memoryFS{size: 1000}},
		"the pod's":         {v1.EmptyDirVolumeSource{Medium: "Memory"}, []v1.Container{limit("memory", "100"), limit("memory", "200")}, memoryFS{size: 300}},
		"the volume's":      {v1.EmptyDirVolumeSource{Medium: "Memory", SizeLimit: new(q("50"))}, []v1.Container{limit("memory", "100")}, memoryFS{size: 50}},
		"the only pages":    {v1.EmptyDirVolumeSource{Medium: "HugePages"}, []v1.Container{limit("hugepages-2Mi", "4Mi")}, memoryFS{hugePageSize: 2 << 20}},
		"the named pages":   {v1.EmptyDirVolumeSource{Medium: "HugePages-1Gi"}, []v1.Container{limit("hugepages-2Mi", "4Mi"), limit("hugepages-1Gi", "1Gi")}, memoryFS{hugePageSize: 1 << 30}},
		"ambiguous pages":   {v1.EmptyDirVolumeSource{Medium: "HugePages"}, []v1.Container{limit("hugepages-2Mi", "4Mi"), limit("hugepages-1Gi", "1Gi")}, memoryFS{}},
		"an unknown medium": {v1.EmptyDirVolumeSource{Medium: "Tape"}, nil, memoryFS{}},
	} {
		got, err := m.memoryFor(&v1.Pod{Spec: v1.PodSpec{Containers: c.containers}}, &c.source)
		if (err != nil) != (c.want == memoryFS{}) || err == nil && *got != c.want {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
		}
	}
}

func TestRecursiveReadOnlyFollowsTheRuntime(t *testing.T) {
	node := &v1.Node{}
	r, pod := newRig(t, Options{Node: func() *v1.Node { return node }}), podWith(diskVolume)
	mount := &pod.Spec.Containers[0].VolumeMounts[0]
	mount.ReadOnly, mount.RecursiveReadOnly = true, new(v1.RecursiveReadOnlyIfPossible)
	check.Equal(t, "if possible, and it is not", r.start(pod)[0].RecursiveReadOnly, false)
	mount.RecursiveReadOnly = new(v1.RecursiveReadOnlyEnabled)
	_, err := r.configure(pod)
	wantError(t, err, "recursiveReadOnly is not supported")
	node.Status.RuntimeHandlers = []v1.NodeRuntimeHandler{{Features: &v1.NodeRuntimeHandlerFeatures{RecursiveReadOnlyMounts: new(true)}}}
	check.Equal(t, "where it is possible", r.start(pod)[0].RecursiveReadOnly, true)
}

// csiPlugin provides CSI volumes as plain directories.
type csiPlugin struct {
	busy     error
	tornDown []string
}

func (*csiPlugin) Provides(spec Spec) bool { return spec.Volume.CSI != nil }

func (*csiPlugin) SetUp(_ context.Context, args SetUpArgs) (Source, error) {
	path := filepath.Join(args.Dir, "mount")
	return Source{Path: path, ApplyFSGroup: true}, os.Mkdir(path, 0o700)
}

func (p *csiPlugin) TearDown(_ context.Context, args TearDownArgs) error {
	p.tornDown = append(p.tornDown, args.Dir)
	return p.busy
}

func TestPlugin(t *testing.T) {
	plugin := &csiPlugin{busy: errors.New("the driver is away")}
	options := Options{RootDir: t.TempDir(), Plugins: map[string]Plugin{"kubernetes.io/csi": plugin}}
	r, pod := newRig(t, options), podWith(csiVolume)
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(os.Getgid()))}
	check.Must(t, r.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: pod}))
	dir := r.path("volumes/kubernetes.io~csi/v0")
	check.Equal(t, "mounts", r.start(pod), []nodekit.Mount{{ContainerPath: "/v0", HostPath: dir + "/mount"}})
	check.Equal(t, "mode", modeOf(t, dir, "mount"), fs.ModeSetgid|0o770)

	r = newRig(t, options)
	leftovers, err := r.ListLeftovers(t.Context())
	check.Must(t, err)
	check.Equal(t, "what a later agent finds", leftovers, []types.UID{uid})
	wantError(t, r.cleanUp(), "the driver is away")
	plugin.busy = nil
	check.Must(t, r.cleanUp())
	check.Must(t, r.cleanUp())
	check.Equal(t, "teardowns", plugin.tornDown, []string{dir, dir})
	check.Equal(t, "pods", names(t, r.path("..")), nil)

	_, err = New(Options{Plugins: map[string]Plugin{secretPlugin: plugin}})
	wantError(t, err, "taken by a built-in kind")
}
