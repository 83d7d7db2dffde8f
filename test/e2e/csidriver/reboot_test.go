//go:build e2e

package csidriver

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestVolumeOutlastsReboot(t *testing.T) {
	t.Parallel()
	for name, dir := range map[string]string{"device gone": "", "device left": testbed.HostDir(t)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
			driver := testbed.StartLoopDriver(t, node, dir)
			id := driver.CreateVolume(t, "16Mi", v1.PersistentVolumeFilesystem).Spec.CSI.VolumeHandle
			staging, target := filepath.Join(node.RootDir, "staging"), filepath.Join(node.RootDir, "target")
			check.Must(t, os.Mkdir(staging, 0o750))
			capability := &csi.VolumeCapability{
				AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
				AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
			}
			stage := &csi.NodeStageVolumeRequest{VolumeId: id, StagingTargetPath: staging, VolumeCapability: capability}
			publish := &csi.NodePublishVolumeRequest{VolumeId: id, StagingTargetPath: staging, TargetPath: target, VolumeCapability: capability}
			remove := &csi.DeleteVolumeRequest{VolumeId: id}
			ctx, nodeService, controller := t.Context(), csi.NewNodeClient(driver.Conn), csi.NewControllerClient(driver.Conn)
			succeeds, isPremature := expectCode(t, codes.OK), expectCode(t, codes.FailedPrecondition)

			succeeds(nodeService.NodeStageVolume(ctx, stage))
			succeeds(nodeService.NodePublishVolume(ctx, publish))
			testbed.WriteFile(t, filepath.Join(target, "file"), "kept")

			node.Reboot(t)
			driver.Driver.Start(t)
			isPremature(nodeService.NodePublishVolume(ctx, publish))
			succeeds(nodeService.NodeStageVolume(ctx, stage))
			publish.Readonly = true
			succeeds(nodeService.NodePublishVolume(ctx, publish))
			if content, err := os.ReadFile(filepath.Join(target, "file")); string(content) != "kept" {
				t.Errorf("the file has %q, %v", content, err)
			}
			if os.Remove(filepath.Join(target, "file")) == nil {
				t.Error("a read-only volume can be changed")
			}
			if devices := driver.LoopDevices(t); len(devices) != 1 {
				t.Errorf("the volume is on %q", devices)
			}
			publish.Readonly = false
			expectCode(t, codes.AlreadyExists)(nodeService.NodePublishVolume(ctx, publish))
			isPremature(controller.DeleteVolume(ctx, remove))

			succeeds(nodeService.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target}))
			succeeds(nodeService.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: staging}))
			succeeds(controller.DeleteVolume(ctx, remove))
			expectNothingLeft(t, driver)
		})
	}
}

// expectCode returns a function that takes the results of a call.
func expectCode(t *testing.T, want codes.Code) func(any, error) {
	return func(_ any, err error) {
		t.Helper()
		if status.Code(err) != want {
			t.Fatalf("the call returned %v; want %s", err, want)
		}
	}
}
