package main

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// NodeStageVolume attaches the volume's file to a loop device. Unless the volume is raw, it then
// mounts the device, which it formats if it is blank.
func (n node) NodeStageVolume(_ context.Context, request *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	if request.StagingTargetPath == "" {
		return nil, missing("staging_target_path")
	}
	if err := checkCapabilities(request.VolumeCapability); err != nil {
		return nil, err
	}
	image, err := n.images.find(request.VolumeId)
	if err != nil {
		return nil, err
	}
	device, err := attachLoopDevice(image.path)
	if err != nil {
		return nil, internal(err)
	}
	if request.VolumeCapability.GetBlock() != nil {
		return &csi.NodeStageVolumeResponse{}, nil
	}
	as, err := device.presenceAt(request.StagingTargetPath)
	if err != nil {
		return nil, internal(err)
	}
	if as == asFileSystem {
		return &csi.NodeStageVolumeResponse{}, nil
	}
	flags := slices.Clone(request.VolumeCapability.GetMount().MountFlags)
	if forbidsWriting(request.VolumeCapability) {
		flags = append(flags, "ro")
	}
	// The specification says that mount flags may be secret.
	if err := n.mounter.FormatAndMountSensitive(string(device), request.StagingTargetPath, fsType, nil, flags); err != nil {
		// After this error, no call to unstage need follow.
		return nil, internal(errors.Join(err, detachLoopDevice(image.path)))
	}
	return &csi.NodeStageVolumeResponse{}, nil
}

// NodeUnstageVolume undoes whatever is left of staging. The directory stays, for it is the caller's.
func (n node) NodeUnstageVolume(_ context.Context, request *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	switch {
	case request.VolumeId == "":
		return nil, missing("volume_id")
	case request.StagingTargetPath == "":
		return nil, missing("staging_target_path")
	}
	if err := n.unmountIfMounted(request.StagingTargetPath); err != nil {
		return nil, internal(err)
	}
	image, err := n.images.find(request.VolumeId)
	if status.Code(err) == codes.NotFound {
		// An error would have the caller try for ever.
		return &csi.NodeUnstageVolumeResponse{}, nil
	}
	if err != nil {
		return nil, err
	}
	return &csi.NodeUnstageVolumeResponse{}, internal(detachLoopDevice(image.path))
}

func (n node) unmountIfMounted(path string) error {
	mounted, err := n.mounter.IsMountPoint(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil || !mounted {
		return err
	}
	return n.mounter.Unmount(path)
}
