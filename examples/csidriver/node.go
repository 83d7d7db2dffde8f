package main

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/mount-utils"
	"k8s.io/utils/exec"
)

// volumeLimit is how many volumes the scheduler may put on a node.
const volumeLimit = 128

// node is the Node service, which makes volumes usable. See also stage.go and publish.go.
type node struct {
	csi.UnimplementedNodeServer
	name    string
	images  images
	mounter *mount.SafeFormatAndMount
}

func newNode(name string, images images) node {
	return node{name: name, images: images, mounter: mount.NewSafeFormatAndMount(mount.NewWithoutSystemd(""), exec.New())}
}

func (n node) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: n.name, MaxVolumesPerNode: volumeLimit, AccessibleTopology: topologyOf(n.name)}, nil
}

func (node) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	rpc := func(kind csi.NodeServiceCapability_RPC_Type) *csi.NodeServiceCapability {
		return &csi.NodeServiceCapability{Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}}}
	}
	return &csi.NodeGetCapabilitiesResponse{Capabilities: []*csi.NodeServiceCapability{
		rpc(csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME),
		rpc(csi.NodeServiceCapability_RPC_GET_VOLUME_STATS),
		rpc(csi.NodeServiceCapability_RPC_EXPAND_VOLUME),
	}}, nil
}

func (n node) NodeExpandVolume(_ context.Context, request *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	device, as, err := n.volumeAt(request.VolumeId, request.VolumePath)
	if err != nil {
		return nil, err
	}
	if err := device.takeFileSize(); err != nil {
		return nil, internal(err)
	}
	size, err := device.size()
	if err != nil {
		return nil, internal(err)
	}
	if size < request.CapacityRange.GetRequiredBytes() {
		return nil, status.Errorf(codes.OutOfRange, "the volume has only %d bytes; ControllerExpandVolume comes first", size)
	}
	if as == asFileSystem {
		if _, err := mount.NewResizeFs(n.mounter.Exec).Resize(string(device), request.VolumePath); err != nil {
			return nil, internal(err)
		}
	}
	return &csi.NodeExpandVolumeResponse{CapacityBytes: size}, nil
}

func (n node) NodeGetVolumeStats(_ context.Context, request *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	device, as, err := n.volumeAt(request.VolumeId, request.VolumePath)
	if err != nil {
		return nil, err
	}
	if as == asBlockDevice {
		size, err := device.size()
		if err != nil {
			return nil, internal(err)
		}
		return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{{Unit: csi.VolumeUsage_BYTES, Total: size}}}, nil
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(request.VolumePath, &stat); err != nil {
		return nil, internal(err)
	}
	return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{{
		Unit:      csi.VolumeUsage_BYTES,
		Total:     int64(stat.Blocks) * stat.Bsize,
		Available: int64(stat.Bavail) * stat.Bsize,
		Used:      int64(stat.Blocks-stat.Bfree) * stat.Bsize,
	}, {
		Unit:      csi.VolumeUsage_INODES,
		Total:     int64(stat.Files),
		Available: int64(stat.Ffree),
		Used:      int64(stat.Files - stat.Ffree),
	}}}, nil
}

// volumeAt returns a volume's device and how it appears at the path, or NotFound if it does not.
func (n node) volumeAt(id, path string) (loopDevice, presence, error) {
	if path == "" {
		return noDevice, absent, missing("volume_path")
	}
	device, err := n.deviceOf(id)
	if err != nil {
		return noDevice, absent, err
	}
	as, err := device.presenceAt(path)
	if err != nil {
		return noDevice, absent, internal(err)
	}
	if as == absent {
		return noDevice, absent, status.Errorf(codes.NotFound, "the volume is not at %s", path)
	}
	return device, as, nil
}

// deviceOf returns a volume's device, or noDevice.
func (n node) deviceOf(id string) (loopDevice, error) {
	image, err := n.images.find(id)
	if err != nil {
		return noDevice, err
	}
	device, err := findLoopDevice(image.path)
	return device, internal(err)
}
