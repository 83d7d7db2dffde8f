package main

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/mount-utils"
)

// NodePublishVolume binds the staged file system, or the loop device itself, to the target.
//
// A read-only mount does not stop writes to a device. For a raw volume, that is left to the
// container's device rules, which the node agent sets.
func (n node) NodePublishVolume(_ context.Context, request *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if request.TargetPath == "" {
		return nil, missing("target_path")
	}
	if err := checkCapabilities(request.VolumeCapability); err != nil {
		return nil, err
	}
	device, err := n.deviceOf(request.VolumeId)
	if err != nil {
		return nil, err
	}
	b := binding{
		source:   request.StagingTargetPath,
		target:   request.TargetPath,
		as:       asFileSystem,
		readOnly: request.Readonly || forbidsWriting(request.VolumeCapability),
	}
	if request.VolumeCapability.GetBlock() != nil {
		b.source, b.as = string(device), asBlockDevice
	}

	atSource, err := device.presenceAt(b.source)
	if err != nil {
		return nil, internal(err)
	}
	if atSource != b.as {
		return nil, status.Error(codes.FailedPrecondition, "the volume is not staged")
	}
	atTarget, err := device.presenceAt(b.target)
	if err != nil {
		return nil, internal(err)
	}
	if atTarget != absent {
		return &csi.NodePublishVolumeResponse{}, b.checkExisting(atTarget)
	}
	return &csi.NodePublishVolumeResponse{}, internal(b.create(n.mounter))
}

// NodeUnpublishVolume unmounts and removes the target, which it does not empty.
func (n node) NodeUnpublishVolume(_ context.Context, request *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	switch {
	case request.VolumeId == "":
		return nil, missing("volume_id")
	case request.TargetPath == "":
		return nil, missing("target_path")
	}
	return &csi.NodeUnpublishVolumeResponse{}, internal(mount.CleanupMountPoint(request.TargetPath, n.mounter.Interface, true))
}

// binding is the bind mount that publishes a volume.
type binding struct {
	source, target string
	as             presence
	readOnly       bool
}

func (b binding) create(mounter mount.Interface) error {
	if err := b.createTarget(); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	options := []string{"bind"}
	if b.readOnly {
		options = append(options, "ro")
	}
	return mounter.Mount(b.source, b.target, "", options)
}

func (b binding) createTarget() error {
	if b.as == asFileSystem {
		return os.Mkdir(b.target, 0o750)
	}
	file, err := os.OpenFile(b.target, os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return file.Close()
}

// checkExisting returns AlreadyExists unless the mount at the target is the one that b would make.
func (b binding) checkExisting(as presence) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(b.target, &stat); err != nil {
		return internal(err)
	}
	readOnly := stat.Flags&unix.ST_RDONLY != 0
	if as != b.as || readOnly != b.readOnly {
		return status.Errorf(codes.AlreadyExists, "the volume is published at %s in another way", b.target)
	}
	return nil
}
