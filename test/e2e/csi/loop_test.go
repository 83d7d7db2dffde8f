//go:build e2e

package csi

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// These tests have examples/csidriver, with the real registrar, loop devices and ext4.

const loopClass = "loop"

var startLoopAttacher sync.Once

func (w *world) startLoopDriver(node *testbed.Node, dir string) *testbed.LoopDriver {
	startLoopAttacher.Do(func() {
		cluster.StartAttacher(forAllTests{w.T}, testbed.LoopDriverName)
		testbed.Create(w, cluster.Client.StorageV1().StorageClasses(), testbed.LoopStorageClass(loopClass))
	})
	driver := testbed.StartLoopDriver(w, node, dir)
	node.WaitCSIDriver(w, testbed.LoopDriverName)
	return driver
}

func (w *world) loopClaim(driver *testbed.LoopDriver, name string, mode v1.PersistentVolumeMode) *v1.PersistentVolume {
	made := driver.CreateVolume(w, "16Mi", mode).Spec
	return binddriver.Claim(w.T, cluster, "", name, func(pv *v1.PersistentVolume) {
		pv.Spec.CSI, pv.Spec.VolumeMode, pv.Spec.StorageClassName = made.CSI, &mode, loopClass
	})
}

// withDevice gives a pod a claim as /dev/<claim>.
func withDevice(pod *v1.Pod, claim string) *v1.Pod {
	main := &binddriver.Mount(pod, claim).Spec.Containers[0]
	main.VolumeMounts = main.VolumeMounts[:len(main.VolumeMounts)-1]
	main.VolumeDevices = append(main.VolumeDevices, v1.VolumeDevice{Name: claim, DevicePath: "/dev/" + claim})
	return pod
}

func (w *world) waitNoLoopDevices(driver *testbed.LoopDriver) {
	w.Helper()
	testbed.Eventually(w, "the loop devices to go", func(context.Context) error {
		if left := driver.LoopDevices(w); len(left) > 0 {
			return fmt.Errorf("these are left: %q", left)
		}
		return nil
	})
}

func TestVolumeMovesToAnotherNode(t *testing.T) {
	w := newWorld(t)
	other, dir := addNode(t), testbed.HostDir(t)
	driver := w.startLoopDriver(w.node, dir)
	w.startLoopDriver(other, dir)
	w.loopClaim(driver, "data", v1.PersistentVolumeFilesystem)
	first := w.run(podWith("first", "data"))
	first.Expect(t, "main", testbed.Outputs{"printf moved >/data/file": "", "awk '$2 == \"/data\" {print $3}' /proc/mounts": "ext4"})

	second := other.CreatePod(t, podWith("second", "data"))
	second.WaitWarning(t, "Multi-Attach error")
	driver.Driver.Freeze(t)
	first.DeleteWithGrace(t, 0)
	testbed.Eventually(t, "the first pod to stop", func(context.Context) error {
		for _, c := range w.node.Runtime.Containers(t, first.UID) {
			if strings.Contains(c.State.String(), "RUNNING") {
				return fmt.Errorf("%s runs", c.Id)
			}
		}
		return nil
	})
	if node := w.node.Object(t); len(node.Status.VolumesInUse) != 1 || len(other.Runtime.Containers(t, second.UID)) > 0 {
		t.Errorf("the disk is mounted on the first node, whose volumesInUse are %q", node.Status.VolumesInUse)
	}
	driver.Driver.Thaw(t)
	second.WaitReady(t)
	second.Expect(t, "main", testbed.Outputs{"cat /data/file": "moved"})
	w.waitReleased()
}

func TestBlockVolumeGrows(t *testing.T) {
	w := newWorld(t)
	driver := w.startLoopDriver(w.node, "")
	driver.StartResizer(t)
	pv := w.loopClaim(driver, "raw", v1.PersistentVolumeBlock)
	pod := w.run(withDevice(podWith("raw"), "raw"))
	pod.Expect(t, "main", testbed.Outputs{"blockdev --getsize64 /dev/raw": "16777216", "printf block >/dev/raw; sync; head -c 5 /dev/raw": "block"})

	link, err := os.Readlink(filepath.Join(w.node.RootDir, "pods", string(pod.UID), "volumeDevices/kubernetes.io~csi", pv.Name))
	check.Must(t, err)
	check.Equal(t, "the link", link, w.pluginDir("volumeDevices/publish", pv.Name, string(pod.UID)))
	check.Equal(t, "loop devices, with the one that holds it", len(driver.LoopDevices(t)), 2)
	w.wantRecord(w.pluginDir("volumeDevices", pv.Name, "data/vol_data.json"), map[string]string{
		"driverName": testbed.LoopDriverName, "volumeHandle": pv.Spec.CSI.VolumeHandle, "specVolID": pv.Name, "nodeName": w.node.Name,
		"attachmentID": "csi-" + hash(pv.Spec.CSI.VolumeHandle+testbed.LoopDriverName+w.node.Name),
	})

	cluster.Kubectl(t, "patch", "pvc", "raw", "-p", `{"spec": {"resources": {"requests": {"storage": "32Mi"}}}}`)
	pod.WaitEvent(t, "FileSystemResizeSuccessful")
	pod.Expect(t, "main", testbed.Outputs{"blockdev --getsize64 /dev/raw": "33554432"})
	testbed.Eventually(t, "the claim to show its new size", func(ctx context.Context) error {
		claim, err := cluster.Client.CoreV1().PersistentVolumeClaims(pod.Namespace).Get(ctx, "raw", metav1.GetOptions{})
		if s := claim.Status; err == nil && (s.Capacity.Storage().String() != "32Mi" || len(s.Conditions)+len(s.AllocatedResourceStatuses) > 0) {
			return fmt.Errorf("its status is %v", s)
		}
		return err
	})
	w.remove(pod)
	w.waitReleased()
	w.waitNoLoopDevices(driver)
}

func TestGenericEphemeralVolume(t *testing.T) {
	w := newWorld(t)
	w.startLoopDriver(w.node, "").StartProvisioner(t)
	spec := podWith("scratch", "data")
	spec.Spec.NodeSelector = map[string]string{v1.LabelHostname: w.node.Name}
	spec.Spec.Volumes[0].VolumeSource = v1.VolumeSource{Ephemeral: &v1.EphemeralVolumeSource{VolumeClaimTemplate: &v1.PersistentVolumeClaimTemplate{
		Spec: v1.PersistentVolumeClaimSpec{
			StorageClassName: new(loopClass),
			AccessModes:      []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
			Resources:        v1.VolumeResourceRequirements{Requests: v1.ResourceList{v1.ResourceStorage: resource.MustParse("16Mi")}},
		},
	}}}
	pod := cluster.CreatePod(t, spec)
	pod.WaitReady(t)
	pod.Expect(t, "main", testbed.Outputs{"ls /data": "lost+found"})
	w.remove(pod)
	w.waitReleased()
}

// writer appends to its file system and overwrites its device without end, and exits if either fails.
func writer(name string) *v1.Pod {
	pod := withDevice(podWith(name, name+"-files"), name+"-raw")
	pod.Spec.Containers[0].Command[2] = fmt.Sprintf(
		`set -e; trap 'exit 0' TERM; while :; do echo line >>/%[1]s-files/log; printf %[1]s | dd of=/dev/%[1]s-raw conv=fsync 2>/dev/null; sleep 0.2; done`, name)
	return pod
}

func TestAgentsChangeUnderWritingPods(t *testing.T) {
	w := newWorld(t)
	w.node.StopAgent(t)
	w.node.StartKubelet(t)
	driver := w.startLoopDriver(w.node, "")
	start := func(name string) *testbed.Pod {
		w.loopClaim(driver, name+"-files", v1.PersistentVolumeFilesystem)
		w.loopClaim(driver, name+"-raw", v1.PersistentVolumeBlock)
		return w.create(writer(name))
	}
	stays, fromKubelet := start("stays"), start("kubelets")
	before := testbed.ContainerStatus(stays.WaitReady(t), "main")
	fromKubelet.WaitReady(t)

	// Each agent removes a pod that the other has started.
	w.node.StopAgent(t)
	w.node.StartAgent(t)
	fromAgent := start("agents")
	fromAgent.WaitReady(t)
	w.remove(fromKubelet)
	w.node.Wait(t, "with four volumes", func(node *v1.Node) bool { return len(node.Status.VolumesInUse) == 4 })

	w.node.StopAgent(t)
	w.node.StartKubelet(t)
	w.remove(fromAgent)
	w.node.Wait(t, "with two volumes", func(node *v1.Node) bool { return len(node.Status.VolumesInUse) == 2 })

	w.node.StopAgent(t)
	w.node.StartAgent(t)
	log := filepath.Join(w.targetPath(stays, stays.Namespace+"-stays-files"), "log")
	check.Must(t, os.Remove(log))
	testbed.Eventually(t, "the pod to write on", func(context.Context) error {
		_, err := os.Stat(log)
		return err
	})
	check.Equal(t, "the container", testbed.ContainerStatus(stays.Get(t), "main").ContainerID, before.ContainerID)
	check.Equal(t, "the runtime's containers", len(w.node.Runtime.Containers(t, stays.UID)), 1)
	w.remove(stays)
	w.waitReleased()
	w.waitNoLoopDevices(driver)
}

func TestLocalDevices(t *testing.T) {
	w := newWorld(t)
	dir := testbed.HostDir(t)
	local := func(name string, mode v1.PersistentVolumeMode) {
		image := filepath.Join(dir, name)
		check.Must(t, os.WriteFile(image, make([]byte, 8<<20), 0o600))
		device, err := w.node.Command("losetup", "--find", "--show", image) // The bed frees it.
		check.Must(t, err)
		binddriver.Claim(t, cluster, "", name, func(pv *v1.PersistentVolume) {
			pv.Spec.CSI, pv.Spec.Local, pv.Spec.VolumeMode = nil, &v1.LocalVolumeSource{Path: strings.TrimSpace(device)}, &mode
			pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
				MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpExists}},
			}}}}
		})
	}
	local("files", v1.PersistentVolumeFilesystem)
	local("raw", v1.PersistentVolumeBlock)
	// The agent must also let go of what a kubelet has set up.
	w.node.StopAgent(t)
	w.node.StartKubelet(t)
	first := w.run(withDevice(podWith("first", "files"), "raw"))
	first.Exec(t, "main", "printf file >/files/file; printf block | dd of=/dev/raw conv=fsync")
	w.node.StopAgent(t)
	w.node.StartAgent(t)
	letGo := func(pod *testbed.Pod) {
		w.remove(pod)
		testbed.Eventually(t, "the devices to be let go", func(context.Context) error {
			files, _ := filepath.Glob(filepath.Join(w.node.RootDir, "plugins/kubernetes.io/local-volume/*/*"))
			devices, _ := filepath.Glob(filepath.Join(w.node.RootDir, "plugins/kubernetes.io~local-volume/*/*"))
			if left := append(files, devices...); len(left) > 0 {
				return fmt.Errorf("these are left: %q", left)
			}
			return nil
		})
	}
	letGo(first)
	second := w.run(withDevice(podWith("second", "files"), "raw"))
	second.Expect(t, "main", testbed.Outputs{"cat /files/file; head -c 5 /dev/raw": "fileblock"})
	letGo(second)
}
