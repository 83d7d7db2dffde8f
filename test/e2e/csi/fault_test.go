//go:build e2e

package csi

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// lie answers with success, and does nothing.
func lie(context.Context, func() error) error { return nil }

func (w *world) wantInUse(handle string) {
	w.Helper()
	if !w.isInUse(handle) {
		w.Errorf("volume %s is still mounted, and has left volumesInUse", handle)
	}
}

func TestRestartBetweenUnpublishAndUnstage(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet forgets the staged volume")
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	w.claim("whole")
	w.claim("damaged")
	pod := w.run(podWith("pod", "whole", "damaged"))
	w.on("NodeUnstageVolume", hang)
	w.remove(pod)
	waitRequests[*csiapi.NodeUnstageVolumeRequest](w, 2)

	w.node.KillAgent(t)
	check.Must(t, os.Truncate(recordOf(w.stagingPath("damaged")), 5))
	w.node.StartAgent(t)
	waitRequests[*csiapi.NodeUnstageVolumeRequest](w, 4)
	w.wantInUse("whole")
	w.wantInUse("damaged")
	w.driver.Stop()
	w.driver = binddriver.Start(t, w.node, w.driver.Options)
	w.waitReleased()
}

func TestDamagedRecordsOfPodsThatLeftMeanwhile(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet leaves the mounts behind")
	w := newWorld(t)
	modes := []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral}
	w.startDriver(storagev1.CSIDriverSpec{VolumeLifecycleModes: modes})
	forcedPV, gracefulPV := w.claim("forced"), w.claim("graceful")
	spec := podWith("graceful", "graceful", "inline")
	spec.Spec.Volumes[1].VolumeSource = v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: w.driverName()}}
	forced, graceful := w.run(podWith("forced", "forced")), w.run(spec)

	w.node.KillAgent(t)
	for _, path := range []string{w.targetPath(forced, forcedPV.Name), w.stagingPath("forced"), w.targetPath(graceful, gracefulPV.Name), w.targetPath(graceful, "inline")} {
		check.Must(t, os.Truncate(recordOf(path), 0))
	}
	forced.DeleteWithGrace(t, 0)
	graceful.Delete(t)
	w.node.StartAgent(t)
	graceful.WaitGone(t)
	w.waitReleased()
	check.Equal(t, "calls to unpublish", len(binddriver.Requests[*csiapi.NodeUnpublishVolumeRequest](w.driver)), 3)
	w.wantFile(filepath.Join(w.driver.VolumeDir("forced"), "name"), "forced")
}

func TestReboot(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	w.claim("stays")
	w.claim("leaves")
	spec := podWith("stays", "stays")
	spec.Spec.Containers[0].Command[2] = "cat /stays/name >>/journal/runs || echo empty >>/journal/runs; " + testbed.IdleScript
	journal := testbed.HostDir(t)
	testbed.MountHostDir(spec, "journal", journal)
	stays, leaves := w.run(spec), w.run(podWith("leaves", "leaves"))
	stays.WaitOutputs(t, "main", testbed.Outputs{"cat /journal/runs": "stays"})

	w.node.Reboot(t)
	w.driver.Stop()
	leaves.DeleteWithGrace(t, 0)
	w.node.StartAgent(t)
	stays.WaitWarning(t, "not found in the list of registered CSI drivers")
	w.driver = binddriver.Start(t, w.node, w.driver.Options)
	stays.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount > 0 && s.Ready })
	stays.WaitOutputs(t, "main", testbed.Outputs{"cat /journal/runs": "staysstays"})
	w.remove(stays)
	w.waitReleased()
}

func TestNoContainerStartsOnAnEmptyDirectory(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet takes a driver's word, and never looks again")
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	pv := w.claim("data")

	w.on("NodeStageVolume", lie)
	pod := w.create(podWith("first", "data"))
	pod.WaitWarning(t, "shows the empty staging directory")
	w.wantNotStarted(pod)
	w.remove(pod)
	w.waitReleased()

	w.on("NodePublishVolume", lie)
	pod = w.create(podWith("second", "data"))
	pod.WaitWarning(t, "does not exist")
	check.Must(t, os.Mkdir(w.targetPath(pod, pv.Name), 0o750))
	pod.WaitWarning(t, "is an empty directory with nothing mounted on it")
	w.wantNotStarted(pod)
	w.driver.Intercept(nil)
	pod.WaitReady(t)

	check.Must(t, errors.Join(unix.Unmount(w.targetPath(pod, pv.Name), 0), unix.Unmount(w.stagingPath("data"), 0)))
	w.restartContainer(pod)
	pod.Expect(t, "main", testbed.Outputs{"cat /data/name": "data"})
	check.Must(t, unix.Unmount(w.stagingPath("data"), 0))
	w.run(podWith("third", "data")).Expect(t, "main", testbed.Outputs{"cat /data/name": "data"})
}

func TestNothingIsReleasedWhileMounted(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet's events and words differ")
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	w.claim("data")
	check.Must(t, os.Mkdir(filepath.Join(w.driver.VolumeDir("data"), "empty"), 0o755))
	pod := w.run(podWith("pod", "data"))
	elsewhere := testbed.HostDir(t)
	check.Must(t, unix.Mount(filepath.Join(w.stagingPath("data"), "empty"), elsewhere, "", unix.MS_BIND, ""))

	w.on("NodeUnpublishVolume", lie)
	pod.Delete(t)
	pod.WaitWarning(t, "NodeUnpublishVolume of CSI driver "+w.driverName()+" succeeded, but")
	w.on("NodeUnstageVolume", lie)
	pod.WaitGone(t)
	w.waitLogged("is still mounted at " + elsewhere)
	check.Equal(t, "calls to unstage", len(binddriver.Requests[*csiapi.NodeUnstageVolumeRequest](w.driver)), 0)

	check.Must(t, unix.Unmount(elsewhere, 0))
	w.waitLogged("globalmount is still mounted")
	w.wantInUse("data")
	w.driver.Intercept(nil)
	w.waitReleased()
	w.wantFile(filepath.Join(w.driver.VolumeDir("data"), "name"), "data")
	check.Must(t, os.Remove(filepath.Join(w.driver.VolumeDir("data"), "empty")))
}

func (w *world) waitLogged(text string) {
	w.Helper()
	testbed.Eventually(w, "the log to say "+text, func(context.Context) error {
		if !strings.Contains(w.node.AgentLog(w), text) {
			return errors.New("it does not")
		}
		return nil
	})
}

func TestStagesAgainAfterAnUncertainUnstage(t *testing.T) {
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{})
	w.claim("data")
	first := w.run(podWith("first", "data"))
	w.on("NodeUnstageVolume", func(_ context.Context, proceed func() error) error {
		return errors.Join(status.Error(codes.DeadlineExceeded, "the answer is lost"), proceed())
	})
	w.remove(first)
	waitRequests[*csiapi.NodeUnstageVolumeRequest](w, 1)
	w.run(podWith("second", "data")).Expect(t, "main", testbed.Outputs{"cat /data/name": "data"})
}
