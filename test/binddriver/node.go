package binddriver

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Limit is how many volumes a driver says that its node can have.
const Limit = 200

type nodeServer struct {
	csi.UnimplementedNodeServer
	Options
	nodeName string
	// mu keeps a call that its client has given up from overlapping the next.
	mu sync.Mutex
}

// VolumeDir is where a volume's files are.
func (o Options) VolumeDir(handle string) string { return filepath.Join(o.Dir, handle) }

// FaultFile is a file whose text, if it has any, the driver gives as the reason why a volume is degraded.
func (o Options) FaultFile(handle string) string { return o.VolumeDir(handle) + ".fault" }

func (s *nodeServer) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{
		NodeId:             "id-of-" + s.nodeName,
		MaxVolumesPerNode:  Limit,
		AccessibleTopology: &csi.Topology{Segments: map[string]string{TopologyKey: "rack-1"}},
	}, nil
}

func (s *nodeServer) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	response := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range append(slices.Clone(s.Capabilities), csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, csi.NodeServiceCapability_RPC_GET_VOLUME_STATS) {
		rpc := &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}}
		response.Capabilities = append(response.Capabilities, &csi.NodeServiceCapability{Type: rpc})
	}
	return response, nil
}

func (s *nodeServer) NodeStageVolume(ctx context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	return &csi.NodeStageVolumeResponse{}, s.bind(ctx, s.VolumeDir(r.VolumeId), r.StagingTargetPath)
}

func (s *nodeServer) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	// Like many real drivers, it does not check that the volume is staged.
	return &csi.NodePublishVolumeResponse{}, s.bind(ctx, cmp.Or(r.StagingTargetPath, s.VolumeDir(r.VolumeId)), r.TargetPath)
}

func (s *nodeServer) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	err := s.unmount(ctx, r.TargetPath)
	if err == nil {
		_ = os.Remove(r.TargetPath) // It may have gone already.
	}
	return &csi.NodeUnpublishVolumeResponse{}, err
}

func (s *nodeServer) NodeUnstageVolume(ctx context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	return &csi.NodeUnstageVolumeResponse{}, s.unmount(ctx, r.StagingTargetPath)
}

func (*nodeServer) NodeExpandVolume(context.Context, *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	return &csi.NodeExpandVolumeResponse{}, nil
}

// NodeGetVolumeStats has the same figures for every volume.
func (*nodeServer) NodeGetVolumeStats(context.Context, *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{
		{Unit: csi.VolumeUsage_BYTES, Total: 1000, Used: 300, Available: 600},
		{Unit: csi.VolumeUsage_INODES, Total: 50, Used: 20, Available: 30},
	}}, nil
}

func (s *nodeServer) NodeGetVolumeHealth(_ context.Context, r *csi.NodeGetVolumeHealthRequest) (*csi.NodeGetVolumeHealthResponse, error) {
	health := &csi.VolumeHealth{VolumeId: r.VolumeId}
	if fault, _ := os.ReadFile(s.FaultFile(r.VolumeId)); len(fault) > 0 {
		health.HealthStatuses = []*csi.VolumeHealth_VolumeHealthEntry{{Status: csi.VolumeHealthErrorType_DEGRADED, Reason: "Fault", Message: string(fault)}}
	}
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: health}, nil
}

func (s *nodeServer) bind(ctx context.Context, source, target string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	if err := errors.Join(os.MkdirAll(source, 0o755), os.MkdirAll(target, 0o750)); err != nil {
		return status.Error(codes.Internal, err.Error())
	}
	if mounted, err := mountinfo.Mounted(target); mounted || err != nil {
		return err
	}
	return unix.Mount(source, target, "", unix.MS_BIND, "")
}

func (s *nodeServer) unmount(ctx context.Context, target string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	if err := unix.Unmount(target, 0); !errors.Is(err, unix.EINVAL) && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
