package main

import (
	"context"
	"os"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// controller is the Controller service, which makes, grows and removes the volumes' files.
// It has no ControllerPublishVolume, since a file is on its node already.
type controller struct {
	csi.UnimplementedControllerServer
	node   string
	images images
}

func (controller) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	rpc := func(kind csi.ControllerServiceCapability_RPC_Type) *csi.ControllerServiceCapability {
		return &csi.ControllerServiceCapability{Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}}}
	}
	return &csi.ControllerGetCapabilitiesResponse{Capabilities: []*csi.ControllerServiceCapability{
		rpc(csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME),
		rpc(csi.ControllerServiceCapability_RPC_EXPAND_VOLUME),
	}}, nil
}

func (c controller) CreateVolume(_ context.Context, request *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	switch {
	case request.Name == "":
		return nil, missing("name")
	case len(request.VolumeCapabilities) == 0:
		return nil, missing("volume_capabilities")
	case request.VolumeContentSource != nil:
		return nil, status.Error(codes.InvalidArgument, "a volume cannot be made from a snapshot or another volume")
	case len(request.MutableParameters) > 0:
		return nil, status.Error(codes.InvalidArgument, "a volume has no mutable parameters")
	case !c.satisfies(request.AccessibilityRequirements):
		return nil, status.Errorf(codes.ResourceExhausted, "this instance makes volumes only on node %s", c.node)
	}
	if err := checkCapabilities(request.VolumeCapabilities...); err != nil {
		return nil, err
	}
	size, err := chooseSize(request.CapacityRange)
	if err != nil {
		return nil, err
	}

	id := volumeID(request.Name)
	switch existing, err := c.images.find(id); {
	case status.Code(err) == codes.NotFound:
		if err := c.images.create(id, size); err != nil {
			return nil, internal(err)
		}
	case err != nil:
		return nil, err
	case !fits(existing.size, request.CapacityRange):
		return nil, status.Errorf(codes.AlreadyExists, "the volume exists, with %d bytes", existing.size)
	default:
		size = existing.size
	}
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{
		VolumeId:           id,
		CapacityBytes:      size,
		AccessibleTopology: []*csi.Topology{topologyOf(c.node)},
	}}, nil
}

// satisfies reports whether a volume on this node would do.
func (c controller) satisfies(requirement *csi.TopologyRequirement) bool {
	if len(requirement.GetRequisite()) == 0 {
		return true
	}
	return slices.ContainsFunc(requirement.Requisite, func(t *csi.Topology) bool { return t.Segments[topologyKey] == c.node })
}

func (c controller) DeleteVolume(_ context.Context, request *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	image, err := c.images.find(request.VolumeId)
	if status.Code(err) == codes.NotFound {
		return &csi.DeleteVolumeResponse{}, nil
	}
	if err != nil {
		return nil, err
	}
	device, err := findLoopDevice(image.path)
	if err != nil {
		return nil, internal(err)
	}
	if device != noDevice {
		return nil, status.Errorf(codes.FailedPrecondition, "the volume is still staged, on %s", device)
	}
	return &csi.DeleteVolumeResponse{}, internal(os.Remove(image.path))
}

func (c controller) ValidateVolumeCapabilities(_ context.Context, request *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if len(request.VolumeCapabilities) == 0 {
		return nil, missing("volume_capabilities")
	}
	if _, err := c.images.find(request.VolumeId); err != nil {
		return nil, err
	}
	if err := checkCapabilities(request.VolumeCapabilities...); err != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: status.Convert(err).Message()}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{
		Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: request.VolumeCapabilities},
	}, nil
}

func (c controller) ControllerExpandVolume(_ context.Context, request *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	if request.CapacityRange.GetRequiredBytes() == 0 {
		return nil, missing("capacity_range.required_bytes")
	}
	size, err := chooseSize(request.CapacityRange)
	if err != nil {
		return nil, err
	}
	image, err := c.images.find(request.VolumeId)
	if err != nil {
		return nil, err
	}
	if err := image.grow(size); err != nil {
		return nil, internal(err)
	}
	// Even a raw block volume needs the node, whose loop device keeps its size until it is told.
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: image.size, NodeExpansionRequired: true}, nil
}
