package cgroup

import (
	"errors"
	"io/fs"
	"path"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestPodPaths(t *testing.T) {
	for _, test := range []struct {
		systemd bool
		root    string
		class   v1.PodQOSClass
		want    string
	}{
		{false, "", v1.PodQOSGuaranteed, "/kubepods/pod1-2"},
		{false, "a/b/", v1.PodQOSBestEffort, "/a/b/kubepods/besteffort/pod1-2"},
		{true, "/", v1.PodQOSGuaranteed, "/kubepods.slice/kubepods-pod1_2.slice"},
		{true, "", v1.PodQOSBurstable, "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice"},
		{true, "/a-b/c", v1.PodQOSGuaranteed, "/a_b.slice/a_b-c.slice/a_b-c-kubepods.slice/a_b-c-kubepods-pod1_2.slice"},
		{true, "a-b.slice", v1.PodQOSGuaranteed, "/a.slice/a-b.slice/a-b-kubepods.slice/a-b-kubepods-pod1_2.slice"},
	} {
		n, err := newNames(test.root, test.systemd)
		check.Must(t, err)
		if got := n.pod(test.class, "1-2"); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
		if uid, ok := n.podUID(test.class, path.Base(test.want)); uid != "1-2" || !ok {
			t.Errorf("%+v: the path is taken for pod %q, %v", test, uid, ok)
		}
		if uid, ok := n.podUID(v1.PodQOSGuaranteed, path.Base(n.class(v1.PodQOSBurstable))); ok {
			t.Errorf("%+v: a class is taken for pod %q", test, uid)
		}
	}
}

// Whatever a UID or a directory is called, cleanup stays among the pods of a class.
func FuzzNames(f *testing.F) {
	for _, text := range []string{"", "pod", "../..", "/../../x", "a-b_c", "kubepods-poda.slice", "other-poda.slice", "poda"} {
		f.Add(text, true)
		f.Add(text, false)
	}
	f.Fuzz(func(t *testing.T, text string, systemd bool) {
		n := names{systemd: systemd, root: "/"}
		const class = v1.PodQOSGuaranteed
		if got := n.pod(class, types.UID(text)); path.Dir(got) != n.class(class) {
			t.Errorf("pod %q is at %s", text, got)
		}
		if uid, ok := n.podUID(class, text); ok && n.pod(class, uid) != n.class(class)+"/"+text {
			t.Errorf("%q is taken for pod %q", text, uid)
		}
	})
}

func TestContainerMemoryUsage(t *testing.T) {
	pod, id := podOf("a", v1.Container{}), nodekit.ContainerID{ID: "abc"}
	for _, name := range []string{"abc", "cri-containerd-abc.scope", "crio-abc", "crio-abc.scope"} {
		m, k := start(t, v2Host, Options{})
		prepare(t, m, pod)
		k.cgroups[m.PodPath(pod)+"/crio-conmon-abc.scope"] = &fakeCgroup{usage: 1}
		if _, err := m.ContainerMemoryUsage(pod, id); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("without the container: %v", err)
		}
		k.cgroups[m.PodPath(pod)+"/"+name] = &fakeCgroup{usage: 2}
		if usage, err := m.ContainerMemoryUsage(pod, id); usage != 2 {
			t.Errorf("%s: got %d, %v", name, usage, err)
		}
	}
}
