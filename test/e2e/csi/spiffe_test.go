//go:build e2e

package csi

import (
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// SPIFFE's driver binds the directory of its agent's socket into pods. It stages nothing.
func TestSPIFFE(t *testing.T) {
	w := newWorld(t)
	const name = "csi.spiffe.io"
	w.describeDriver(name, storagev1.CSIDriverSpec{
		AttachRequired: new(false), PodInfoOnMount: new(true), FSGroupPolicy: new(storagev1.NoneFSGroupPolicy),
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral},
	})
	sockets, endpoint := testbed.HostDir(t), filepath.Join(w.node.RootDir, "plugins", name, "csi.sock")
	testbed.WriteFile(t, filepath.Join(sockets, "agent.sock"), "")
	check.Must(t, os.MkdirAll(filepath.Dir(endpoint), 0o750))
	w.node.StartDaemon(t, "spiffe", testbed.Program(t, "spiffe-csi-driver"),
		"-node-id="+w.node.Name, "-csi-socket-path="+endpoint, "-workload-api-socket-dir="+sockets)
	w.node.StartDaemon(t, "spiffe-registrar", testbed.Program(t, "csi-node-driver-registrar"), "--csi-address="+endpoint,
		"--kubelet-registration-path="+endpoint, "--plugin-registration-path="+filepath.Join(w.node.RootDir, "plugins_registry"))
	w.node.WaitCSIDriver(t, name)

	podOf := func(podName string, readOnly bool) *v1.Pod {
		pod := podWith(podName, "spiffe")
		pod.Spec.Volumes[0].VolumeSource = v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: name, ReadOnly: &readOnly}}
		return pod
	}
	pod, refused := w.run(podOf("workload", true)), w.create(podOf("writable", false))
	pod.Expect(t, "main", testbed.Outputs{"ls /spiffe": "agent.sock", "touch /spiffe/new": "touch: /spiffe/new: Read-only file system"})
	refused.WaitWarning(t, "readOnly must be set to 'true'")
	w.remove(pod, refused)
	w.waitReleased()
	w.wantFile(filepath.Join(sockets, "agent.sock"), "")
}
