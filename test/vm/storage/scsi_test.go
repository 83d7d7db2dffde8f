//go:build e2e

package storage

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// The names of the test's disks in the Node's status, but for the adapter's.
const (
	filesVolume   v1.UniqueVolumeName = "kubernetes.io/iscsi/127.0.0.1:3260:" + openTarget + ":0"
	rawVolume     v1.UniqueVolumeName = "kubernetes.io/iscsi/127.0.0.1:3260:" + openTarget + ":1"
	inlineVolume  v1.UniqueVolumeName = "kubernetes.io/iscsi/127.0.0.1:3260:" + privateTarget + ":0"
	unknownVolume v1.UniqueVolumeName = "kubernetes.io/iscsi/127.0.0.1:3260:" + privateTarget + ":1"
)

// The node changes agents both ways, so each has to release what the other has set up. The
// test is not parallel, because udev and multipathd look at all of the machine's devices.
func TestSCSIVolumes(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the test runs both agents, and the kubelet formats a disk whose data it does not know")
	wwid := startSAN(t)
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	createCHAPSecret(t, node.Cluster, "chap", sessionPassword)
	createSCSIClaims(t, node.Cluster)
	all := []v1.UniqueVolumeName{v1.UniqueVolumeName("kubernetes.io/fc/[" + wwid + "]"), filesVolume, rawVolume, inlineVolume}

	t.Log("The agent waits for the controller, and then sets up blank disks.")
	first := node.CreatePod(t, podWithAllDisks("first", wwid))
	waitInUse(t, node, all...)
	waitForDisks(t, 0, 0, 0)
	attach(t, node, append(all, unknownVolume)...)
	first.WaitReady(t)
	first.Expect(t, "main", testbed.Outputs{
		"for file in /files/f /inline/f /fc/f /dev/raw; do echo kept | dd of=$file conv=fsync 2>/dev/null; done": "",
		"stat -c %g /files /inline /fc":                                        "7 7 7",
		"grep -cE '^/dev/(mapper/|dm-).* /files ext4 rw,noatime' /proc/mounts": "1",
	})
	waitForDisks(t, 3, 6, 2)
	checkSCSIUsage(t, node)
	layout := diskLayout(t, node, first)

	t.Log("The kubelet releases them, and sets them up in the same places.")
	node.KillAgent(t)
	node.StartKubelet(t)
	first.Delete(t)
	first.WaitGone(t)
	flushOrphanedMaps(t)
	waitForDisks(t, 0, 0, 0)
	second := node.CreatePod(t, podWithAllDisks("second", wwid))
	second.WaitReady(t)
	check.Equal(t, "the kubelet's layout", diskLayout(t, node, second), layout)
	waitInUse(t, node, all...)

	t.Log("The agent adopts them. A session and a mount stay for as long as any pod needs them.")
	node.KillAgent(t)
	node.StartAgent(t)
	spec := binddriver.Mount(testbed.NewPod("reader", testbed.Idle("main")), "files")
	spec.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	// As a monitoring agent does, it takes a copy of every mount. That must keep no disk in use.
	mountInline(spec, "host", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: filepath.Join(node.RootDir, "plugins")}})
	reader := node.CreatePod(t, spec)
	reader.WaitReady(t)
	reader.Expect(t, "main", testbed.Outputs{"grep -c /host/kubernetes.io/fc/ /proc/mounts": "1"})
	second.Expect(t, "main", testbed.Outputs{"cat /files/f /inline/f /fc/f; head -c 4 /dev/raw": "kept kept kept kept", "touch /files/more": ""})
	check.Equal(t, "restarts", testbed.ContainerStatus(second.Get(t), "main").RestartCount, 0)
	second.Delete(t)
	second.WaitGone(t)
	waitInUse(t, node, filesVolume)
	waitForDisks(t, 2, 2, 1)

	t.Log("After a reboot, the disk is mounted read-only until a pod comes that writes.")
	node.Reboot(t)
	testbed.GuestShell(t, "multipath -F; iscsiadm -m node --logoutall=all")
	node.StartAgent(t)
	reader.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.Ready })
	check.Contains(t, "the mount", testbed.GuestShell(t, "grep /plugins/kubernetes.io/iscsi/ /proc/mounts"), " ext4 ro,")
	writer := node.CreatePod(t, binddriver.Mount(testbed.NewPod("writer", testbed.Idle("main")), "files"))
	writer.WaitReady(t)
	writer.Expect(t, "main", testbed.Outputs{"echo again >>/files/f": ""})
	reader.Expect(t, "main", testbed.Outputs{"cat /files/f": "kept again", "touch /files/f": "touch: /files/f: Read-only file system"})

	t.Log("Pods wait for disks that they must not have.")
	refused := createRefusedPods(t, node)

	t.Log("Pods that are deleted while the agent is down leave nothing.")
	node.KillAgent(t)
	for _, pod := range append(refused, reader, writer) {
		pod.DeleteWithGrace(t, 0)
	}
	node.StartAgent(t)
	waitInUse(t, node)
	waitForDisks(t, 0, 0, 0)
	check.Equal(t, "disks' directories", testbed.GuestShell(t, "cd "+node.RootDir+"/plugins/kubernetes.io; find iscsi fc -name '*-lun-*' -o -name "+wwid), "")
	check.Equal(t, "interfaces", testbed.GuestShell(t, "ls /etc/iscsi/ifaces"), "")
	check.Equal(t, "the unknown data", testbed.GuestShell(t, "tr -d '\\0' </tmp/unknown.lun"), "precious")
	if strings.Contains(node.AgentLog(t), "sesame") {
		t.Error("a password is in the log")
	}
}

func createSCSIClaims(t *testing.T, cluster *testbed.Cluster) {
	for lun, name := range []string{"files", "raw"} {
		binddriver.Claim(t, cluster, "", name, func(pv *v1.PersistentVolume) {
			// Without the port, a kubelet that starts takes the mount for another volume's, and races with itself.
			pv.Spec.CSI, pv.Spec.ISCSI = nil, &v1.ISCSIPersistentVolumeSource{
				TargetPortal: "127.0.0.1:3260", Portals: []string{"127.0.0.2"}, IQN: openTarget, Lun: int32(lun),
				DiscoveryCHAPAuth: true, SessionCHAPAuth: true, SecretRef: &v1.SecretReference{Namespace: cluster.Namespace(t), Name: "chap"},
			}
			if name == "raw" {
				pv.Spec.VolumeMode = new(v1.PersistentVolumeBlock)
			} else {
				pv.Spec.MountOptions = []string{"noatime"}
			}
		})
	}
}

func privateDisk(lun int32) *v1.ISCSIVolumeSource {
	return &v1.ISCSIVolumeSource{
		TargetPortal: "127.0.0.1:3260", IQN: privateTarget, Lun: lun, InitiatorName: new(podInitiator),
		DiscoveryCHAPAuth: true, SecretRef: &v1.LocalObjectReference{Name: "chap"},
	}
}

func mountInline(pod *v1.Pod, name string, source v1.VolumeSource) *v1.Pod {
	binddriver.Mount(pod, name)
	pod.Spec.Volumes[len(pod.Spec.Volumes)-1].VolumeSource = source
	return pod
}

func podWithAllDisks(name, wwid string) *v1.Pod {
	pod := binddriver.Mount(testbed.NewPod(name, testbed.Idle("main")), "raw")
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(7))}
	main := &pod.Spec.Containers[0]
	main.VolumeMounts, main.VolumeDevices = nil, []v1.VolumeDevice{{Name: "raw", DevicePath: "/dev/raw"}}
	binddriver.Mount(pod, "files")
	mountInline(pod, "inline", v1.VolumeSource{ISCSI: privateDisk(0)})
	return mountInline(pod, "fc", v1.VolumeSource{FC: &v1.FCVolumeSource{WWIDs: []string{wwid}}})
}

// createRefusedPods returns once each has been told why. The disk of the claim "files" is mounted.
func createRefusedPods(t *testing.T, node *testbed.Node) (pods []*testbed.Pod) {
	createCHAPSecret(t, node.Cluster, "wrong", "wrong-sesame")
	otherSession := func(secret, initiator string) *v1.ISCSIVolumeSource {
		return &v1.ISCSIVolumeSource{
			TargetPortal: "127.0.0.1:3260", IQN: openTarget, InitiatorName: new("iqn.2026-01.example:" + initiator),
			DiscoveryCHAPAuth: true, SessionCHAPAuth: true, SecretRef: &v1.LocalObjectReference{Name: secret},
		}
	}
	cases := []struct {
		name, warning string
		disk          *v1.ISCSIVolumeSource
	}{
		{"unknown", "is not blank", privateDisk(1)},
		{"wrong", "authorization failure", otherSession("wrong", "wrong")},
		{"twice", "the node is using the disk already", otherSession("chap", "twice")},
	}
	for _, c := range cases {
		pods = append(pods, node.CreatePod(t, mountInline(testbed.NewPod(c.name, testbed.Idle("main")), c.name, v1.VolumeSource{ISCSI: c.disk})))
	}
	for i, c := range cases {
		pods[i].WaitWarning(t, c.warning)
		if events := fmt.Sprint(pods[i].Events(t)); strings.Contains(events, "sesame") {
			t.Errorf("a password is in the events: %s", events)
		}
	}
	return pods
}

// attach does the controller's work, which for these kinds is only to say so.
func attach(t *testing.T, node *testbed.Node, names ...v1.UniqueVolumeName) {
	var attached []v1.AttachedVolume
	for _, name := range names {
		attached = append(attached, v1.AttachedVolume{Name: name})
	}
	patch, err := json.Marshal(map[string]any{"status": map[string]any{"volumesAttached": attached}})
	check.Must(t, err)
	_, err = node.Cluster.Client.CoreV1().Nodes().Patch(t.Context(), node.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	check.Must(t, err)
}

func waitInUse(t *testing.T, node *testbed.Node, names ...v1.UniqueVolumeName) {
	t.Helper()
	node.Wait(t, fmt.Sprint("using ", names), func(object *v1.Node) bool { return slices.Equal(object.Status.VolumesInUse, names) })
}

// diskLayout returns the disks' mount points and the content of a raw one's record, without the pod's UID.
func diskLayout(t *testing.T, node *testbed.Node, pod *testbed.Pod) (layout []string) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(node.RootDir))
	check.Must(t, err)
	for _, mount := range mounts {
		if strings.Contains(mount.Mountpoint, "iscsi/") || strings.Contains(mount.Mountpoint, "fc/") {
			layout = append(layout, strings.ReplaceAll(mount.Mountpoint, string(pod.UID), "UID"))
		}
	}
	records, _ := filepath.Glob(filepath.Join(node.RootDir, "plugins/kubernetes.io/iscsi/volumeDevices/*/*/iscsi.json"))
	check.Equal(t, "raw disks' records", len(records), 1)
	content, err := os.ReadFile(records[0])
	check.Must(t, err)
	t.Logf("%s", content)
	var record map[string]any
	check.Must(t, json.Unmarshal(content, &record))
	delete(record, "MetricsProvider") // The kubelet writes this by accident, and can't read it unless it is null.
	return append(slices.Sorted(slices.Values(layout)), fmt.Sprint(record))
}

func checkSCSIUsage(t *testing.T, node *testbed.Node) {
	response, err := node.HTTPClient(t, "admin", "system:masters").Get(node.URL() + "/stats/summary")
	check.Must(t, err)
	defer response.Body.Close()
	var summary statsapi.Summary
	check.Must(t, json.NewDecoder(response.Body).Decode(&summary))
	mebibytes := map[string]uint64{}
	for _, pod := range summary.Pods {
		for _, volume := range pod.VolumeStats {
			if volume.CapacityBytes != nil {
				mebibytes[volume.Name] = *volume.CapacityBytes >> 20
			}
		}
	}
	for _, name := range []string{"files", "raw", "inline", "fc"} {
		if size := mebibytes[name]; size < 8 || size > 16 {
			t.Errorf("volume %s has %d MiB in /stats/summary", name, size)
		}
	}
}
