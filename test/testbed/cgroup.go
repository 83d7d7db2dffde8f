package testbed

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed/internal/cgrouptree"
)

// Cgroup is the path of a cgroup, below the mount of each hierarchy. Its methods use the kernel's
// own files, on cgroup v1 or v2.
type Cgroup string

// QOSCgroup returns the cgroup of a class. For Guaranteed that is kubepods.
func (n *Node) QOSCgroup(class v1.PodQOSClass) Cgroup {
	kubepods := n.childCgroup(Cgroup(n.Runtime.CgroupRoot), "kubepods")
	if class == v1.PodQOSGuaranteed {
		return kubepods
	}
	return n.childCgroup(kubepods, strings.ToLower(string(class)))
}

// PodCgroup returns the cgroup of a pod from the API, which may be a mirror pod.
func (n *Node) PodCgroup(pod *v1.Pod) Cgroup {
	uid := string(pod.UID)
	if static, ok := pod.Annotations[v1.MirrorPodAnnotationKey]; ok {
		uid = static
	}
	return n.childCgroup(n.QOSCgroup(pod.Status.QOSClass), "pod"+uid)
}

// ContainerCgroup returns the cgroup of the instance that the pod's status names.
func (n *Node) ContainerCgroup(pod *v1.Pod, container string) Cgroup {
	_, name, ok := strings.Cut(ContainerStatus(pod, container).ContainerID, "://")
	if !ok {
		name = "no-instance-of-" + container
	}
	if n.machine.systemd {
		name = "cri-containerd-" + name + ".scope"
	}
	return n.PodCgroup(pod) + "/" + Cgroup(name)
}

func (n *Node) childCgroup(parent Cgroup, name string) Cgroup {
	if n.machine.systemd {
		name = strings.TrimSuffix(path.Base(string(parent)), ".slice") + "-" + strings.ReplaceAll(name, "-", "_") + ".slice"
	}
	return parent + "/" + Cgroup(name)
}

// IsCgroupV2 reports whether the kernel has all its controllers in cgroup v2.
func IsCgroupV2() bool {
	_, err := os.Stat("/sys/fs/cgroup/cgroup.controllers")
	return err == nil
}

// File returns the path of one of the cgroup's files, such as "memory.max".
func (c Cgroup) File(name string) string {
	controller, _, _ := strings.Cut(name, ".")
	if IsCgroupV2() {
		controller = ""
	}
	return path.Join("/sys/fs/cgroup", controller, string(c), name)
}

// NewCgroup makes an empty cgroup beside kubepods, which goes with the node.
func (n *Node) NewCgroup(t TB, name string) Cgroup {
	t.Helper()
	c := n.childCgroup(Cgroup(n.Runtime.CgroupRoot), name)
	if n.machine.systemd {
		must(t, startSlice(string(c)))
	} else {
		must(t, cgrouptree.Create(string(c)))
	}
	return c
}

func startSlice(cgroup string) error {
	if _, err := command("systemctl", "start", path.Base(cgroup)).output(); err != nil {
		return err
	}
	return cgrouptree.Delegate(cgroup)
}

// Exists reports whether the cgroup does.
func (c Cgroup) Exists() bool {
	_, err := os.Stat(c.File("memory.stat"))
	return err == nil
}

// Read returns the content of a file, without the space around it.
func (c Cgroup) Read(t TB, name string) string {
	t.Helper()
	content, err := os.ReadFile(c.File(name))
	must(t, err)
	return strings.TrimSpace(string(content))
}

// Check fails the test unless each file has the given content now.
func (c Cgroup) Check(t TB, want map[string]string) {
	t.Helper()
	if err := c.compare(want); err != nil {
		t.Errorf("%v", err)
	}
}

// Wait returns once each file has the given content.
func (c Cgroup) Wait(t TB, want map[string]string) {
	t.Helper()
	Eventually(t, "the values of a cgroup", func(context.Context) error { return c.compare(want) })
}

func (c Cgroup) compare(want map[string]string) error {
	var wrong string
	for _, name := range slices.Sorted(maps.Keys(want)) {
		content, err := os.ReadFile(c.File(name))
		if err != nil {
			return err
		}
		if got := strings.TrimSpace(string(content)); got != want[name] {
			wrong += fmt.Sprintf("\n  %s is %q, want %q", name, got, want[name])
		}
	}
	if wrong != "" {
		return fmt.Errorf("in cgroup %s:%s", c, wrong)
	}
	return nil
}
