package sim

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"sync"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nodekit/nodekit/internal/background"
)

const (
	driverName = "disks.example.com"
	// marker stands for a mount: it is a file in the directory, and holds the volume's handle.
	marker = "marker"
)

var (
	uncertainCodes = []codes.Code{codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted}
	finalCodes     = []codes.Code{
		codes.Unknown, codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.PermissionDenied, codes.FailedPrecondition,
		codes.OutOfRange, codes.Unimplemented, codes.Internal, codes.DataLoss, codes.Unauthenticated,
	}
)

// driver is a model of a CSI driver and its disks. It outlives agents.
type driver struct {
	csiapi.UnimplementedNodeServer
	w *world

	attaches, stages, republishes, expands bool
	// brokenCall, if set, mostly fails during the storm, so that pods come and go while its effect is in doubt.
	brokenCall string

	// mu is taken before the storage's lock and the runtime's.
	mu      sync.Mutex
	disks   map[string]*disk // by handle
	process *driverProcess
	// damagedRecords are the files that have been truncated.
	damagedRecords []string
}

// disk is the truth about a volume, which no restore of etcd changes.
type disk struct {
	// device is empty while the disk is detached, and is new after each attachment.
	device string
	// stagedAt is empty unless the disk is staged.
	stagedAt string
	// mayPublish means that a stage has succeeded since the last attempt to unstage.
	mayPublish bool
	// targets are true where the disk is published, and false where the agent must fear so.
	targets map[string]bool
	size    int64
	// caller is the context of the call that is at work on the disk, if any.
	caller context.Context
	// excused means that a restore has broken the lock against detaching, and it is yet to be mended.
	excused bool
}

// isHeld reports whether detaching the disk would lose data.
func (k *disk) isHeld() bool {
	for _, published := range k.targets {
		if published {
			return true
		}
	}
	return k.stagedAt != ""
}

type volumeRequest interface{ GetVolumeId() string }

func newDriver(w *world) *driver {
	return &driver{
		w:           w,
		attaches:    w.intN(6) > 0,
		stages:      w.intN(6) > 0,
		republishes: w.intN(3) == 0,
		expands:     w.intN(2) == 0,
		brokenCall:  []string{"", "", "NodeStageVolume", "NodePublishVolume", "NodeUnpublishVolume", "NodeUnstageVolume", "NodeUnstageVolume"}[w.intN(7)],
		disks:       map[string]*disk{},
	}
}

// disk returns a volume's state. The caller holds mu.
func (d *driver) disk(handle string) *disk {
	if d.disks[handle] == nil {
		d.disks[handle] = &disk{targets: map[string]bool{}}
	}
	return d.disks[handle]
}

// intercept judges each call, and subjects it to faults. Handlers run under mu.
func (d *driver) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
	call := path.Base(info.FullMethod)
	if r, ok := request.(volumeRequest); ok {
		call += " " + r.GetVolumeId()
		defer func() { d.w.note("%s: %v", call, status.Code(err)) }()
		if err := d.begin(ctx, call, r); err != nil {
			return nil, err
		}
		defer func() { d.end(r, err) }()
	}
	// A careless driver quotes the request, with its secrets.
	fail := func(among []codes.Code) error {
		return status.Errorf(among[d.w.intN(len(among))], "made up: %v", request)
	}

	f := d.w.draw(call, failure, failure, hang, delay, lostAnswer, death, lateDeath)
	if f == noFault && path.Base(info.FullMethod) == d.brokenCall && d.w.stormy.Load() && d.w.intN(8) > 0 {
		f = failure
		d.w.noteFault("%s: %s", call, f)
	}
	switch f {
	case failure:
		return nil, fail([][]codes.Code{finalCodes, uncertainCodes}[d.w.intN(2)])
	case death:
		d.w.life.Load().die()
		return nil, fail(uncertainCodes)
	case hang:
		_ = background.Sleep(ctx, time.Hour)
		return nil, fail(uncertainCodes)
	case delay: // The work is done even if the caller has gone.
		time.Sleep(time.Duration(d.w.intN(20_000)) * time.Millisecond)
	default:
	}

	d.mu.Lock()
	response, err = handler(ctx, request)
	d.mu.Unlock()
	if f == lateDeath {
		d.w.life.Load().die()
	}
	if f == lostAnswer || f == lateDeath {
		return nil, fail(uncertainCodes)
	}
	return response, err
}

// begin gives the disk to a call, unless that is out of order or another has it.
func (d *driver) begin(ctx context.Context, call string, request volumeRequest) error {
	time.Sleep(time.Millisecond) // The end of an abandoned call may still be on its way.
	d.mu.Lock()
	defer d.mu.Unlock()
	k := d.disk(request.GetVolumeId())
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	if err := d.checkOrder(k, request); err != nil {
		d.w.violate("%s: %v", call, err)
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	if _, ok := request.(*csiapi.NodeUnstageVolumeRequest); ok {
		k.mayPublish = false
	}
	if k.caller != nil {
		return status.Error(codes.Aborted, "an operation is pending")
	}
	k.caller = ctx
	return nil
}

func (d *driver) NodeGetInfo(context.Context, *csiapi.NodeGetInfoRequest) (*csiapi.NodeGetInfoResponse, error) {
	return &csiapi.NodeGetInfoResponse{NodeId: nodeID, MaxVolumesPerNode: attachLimit}, nil
}

func (d *driver) NodeGetCapabilities(context.Context, *csiapi.NodeGetCapabilitiesRequest) (*csiapi.NodeGetCapabilitiesResponse, error) {
	response := &csiapi.NodeGetCapabilitiesResponse{}
	add := func(has bool, c csiapi.NodeServiceCapability_RPC_Type) {
		if has {
			rpc := &csiapi.NodeServiceCapability_Rpc{Rpc: &csiapi.NodeServiceCapability_RPC{Type: c}}
			response.Capabilities = append(response.Capabilities, &csiapi.NodeServiceCapability{Type: rpc})
		}
	}
	add(d.stages, csiapi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME)
	add(d.expands, csiapi.NodeServiceCapability_RPC_EXPAND_VOLUME)
	return response, nil
}

func (d *driver) NodeStageVolume(_ context.Context, r *csiapi.NodeStageVolumeRequest) (*csiapi.NodeStageVolumeResponse, error) {
	k := d.disk(r.VolumeId)
	if err := k.open(r.PublishContext, r.Secrets); err != nil {
		return nil, err
	}
	if err := writeMarker(r.StagingTargetPath, r.VolumeId); err != nil {
		d.w.violate("%s can't be staged: %v", r.VolumeId, err)
		return nil, err
	}
	k.stagedAt = r.StagingTargetPath
	return &csiapi.NodeStageVolumeResponse{}, nil
}

func (d *driver) NodePublishVolume(_ context.Context, r *csiapi.NodePublishVolumeRequest) (*csiapi.NodePublishVolumeResponse, error) {
	k := d.disk(r.VolumeId)
	if err := k.open(r.PublishContext, r.Secrets); err != nil {
		return nil, err
	}
	_ = os.Mkdir(r.TargetPath, 0o750) // If the directory is missing, the next step tells.
	if err := writeMarker(r.TargetPath, r.VolumeId); err != nil {
		d.w.violate("%s can't be published: %v", r.VolumeId, err)
		return nil, err
	}
	k.targets[r.TargetPath] = true
	return &csiapi.NodePublishVolumeResponse{}, nil
}

func (d *driver) NodeExpandVolume(_ context.Context, r *csiapi.NodeExpandVolumeRequest) (*csiapi.NodeExpandVolumeResponse, error) {
	k := d.disk(r.VolumeId)
	k.size = max(k.size, r.CapacityRange.RequiredBytes)
	return &csiapi.NodeExpandVolumeResponse{}, nil
}

func (d *driver) NodeUnpublishVolume(_ context.Context, r *csiapi.NodeUnpublishVolumeRequest) (*csiapi.NodeUnpublishVolumeResponse, error) {
	k := d.disk(r.VolumeId)
	if err := os.Remove(filepath.Join(r.TargetPath, marker)); err != nil && k.targets[r.TargetPath] {
		d.w.violate("the agent has deleted data of %s: %v", r.VolumeId, err)
	}
	os.Remove(r.TargetPath)
	delete(k.targets, r.TargetPath)
	return &csiapi.NodeUnpublishVolumeResponse{}, nil
}

func (d *driver) NodeUnstageVolume(_ context.Context, r *csiapi.NodeUnstageVolumeRequest) (*csiapi.NodeUnstageVolumeResponse, error) {
	os.Remove(filepath.Join(r.StagingTargetPath, marker))
	d.disk(r.VolumeId).stagedAt = ""
	return &csiapi.NodeUnstageVolumeResponse{}, nil
}

// open fails unless a request has what it takes to reach the disk.
func (k *disk) open(publishContext, secrets map[string]string) error {
	if device := publishContext["device"]; device != k.device {
		return status.Errorf(codes.NotFound, "there is no device %q", device)
	}
	if secrets["password"] != password {
		return status.Error(codes.Unauthenticated, "wrong password")
	}
	return nil
}

// writeMarker leaves alone one that is there, since a container may be reading it.
func writeMarker(dir, handle string) error {
	if readMarker(dir) == handle {
		return nil
	}
	return os.WriteFile(filepath.Join(dir, marker), []byte(handle), 0o600)
}

func readMarker(dir string) (handle string) {
	content, _ := os.ReadFile(filepath.Join(dir, marker))
	return string(content)
}
