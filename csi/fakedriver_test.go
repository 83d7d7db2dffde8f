package csi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"sync"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/nodekit/nodekit/registration"
)

// marker is the file that stands for a mounted volume's content.
const marker = "marker"

// fakeDriver stages, and does as it is told. Once it is registered, its fields are set through edit.
type fakeDriver struct {
	plugin   registration.Plugin
	server   *grpc.Server
	listener *bufconn.Listener

	mu           sync.Mutex
	info         *csiapi.NodeGetInfoResponse
	capabilities []capability
	usage        []*csiapi.VolumeUsage
	health       *csiapi.VolumeHealth
	backends     []*backendHealth
	// failures are answered without any effect. DeadlineExceeded is a hang.
	failures map[step]codes.Code
	// pretends means that it publishes an empty directory.
	pretends bool
	calls    []step
	requests map[step]any
}

func (b *bed) newDriver() *fakeDriver {
	b.mu.Lock()
	defer b.mu.Unlock()
	d := &fakeDriver{
		plugin:       registration.Plugin{Name: driverName, Endpoint: fmt.Sprint("/driver", len(b.drivers)), Versions: []string{"1.0.0"}, Since: time.Now()},
		listener:     bufconn.Listen(1 << 16),
		info:         &csiapi.NodeGetInfoResponse{NodeId: "machine"},
		capabilities: []capability{csiapi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME},
		failures:     map[step]codes.Code{},
		requests:     map[step]any{},
	}
	b.drivers[d.plugin.Endpoint] = d
	d.server = grpc.NewServer(grpc.UnaryInterceptor(d.serve))
	csiapi.RegisterNodeServer(d.server, csiapi.UnimplementedNodeServer{})
	go func() { _ = d.server.Serve(d.listener) }()
	b.Cleanup(d.server.Stop)
	return d
}

func (d *fakeDriver) edit(edit func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	edit()
}

func (d *fakeDriver) offer(more ...capability) { d.capabilities = append(d.capabilities, more...) }

// answer sets the code for all calls of a kind from now on.
func (d *fakeDriver) answer(call step, code codes.Code) { d.edit(func() { d.failures[call] = code }) }

func (d *fakeDriver) takeCalls() (calls []step) {
	d.edit(func() { calls, d.calls = d.calls, nil })
	return calls
}

// last returns the last request of a kind, or nil.
func last[R any](d *fakeDriver, call step) (request *R) {
	d.edit(func() { request, _ = d.requests[call].(*R) })
	return request
}

func (d *fakeDriver) lastStage() *csiapi.NodeStageVolumeRequest {
	return last[csiapi.NodeStageVolumeRequest](d, stage)
}

func (d *fakeDriver) lastPublish() *csiapi.NodePublishVolumeRequest {
	return last[csiapi.NodePublishVolumeRequest](d, publish)
}

func (d *fakeDriver) serve(ctx context.Context, request any, info *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
	call := step(path.Base(info.FullMethod))
	var code codes.Code
	d.edit(func() {
		if call != getInfo && call != getCapabilities {
			d.calls = append(d.calls, call)
		}
		d.requests[call], code = request, d.failures[call]
	})
	if code == codes.DeadlineExceeded {
		<-ctx.Done()
	}
	if code != codes.OK {
		return nil, status.Errorf(code, "can't do %v", request)
	}
	return d.perform(request)
}

func (d *fakeDriver) perform(request any) (response any, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	fill := func(dir string) error { return os.WriteFile(filepath.Join(dir, marker), nil, 0o600) }
	switch r := request.(type) {
	case *csiapi.NodeGetInfoRequest:
		return d.info, nil
	case *csiapi.NodeGetCapabilitiesRequest:
		offered := &csiapi.NodeGetCapabilitiesResponse{}
		for _, c := range d.capabilities {
			rpc := &csiapi.NodeServiceCapability_Rpc{Rpc: &csiapi.NodeServiceCapability_RPC{Type: c}}
			offered.Capabilities = append(offered.Capabilities, &csiapi.NodeServiceCapability{Type: rpc})
		}
		return offered, nil
	case *csiapi.NodeGetVolumeStatsRequest:
		return &csiapi.NodeGetVolumeStatsResponse{Usage: d.usage}, nil
	case *csiapi.NodeGetVolumeHealthRequest:
		return &csiapi.NodeGetVolumeHealthResponse{VolumeHealth: d.health}, nil
	case *csiapi.NodeGetStorageHealthRequest:
		return &csiapi.NodeGetStorageHealthResponse{BackendHealth: d.backends}, nil
	case *csiapi.NodeStageVolumeRequest:
		err = fill(r.StagingTargetPath)
	case *csiapi.NodePublishVolumeRequest:
		if err = os.MkdirAll(r.TargetPath, 0o750); !d.pretends {
			err = errors.Join(err, fill(r.TargetPath))
		}
	case *csiapi.NodeUnpublishVolumeRequest:
		os.Remove(filepath.Join(r.TargetPath, marker))
	case *csiapi.NodeUnstageVolumeRequest:
		os.Remove(filepath.Join(r.StagingTargetPath, marker))
	}
	return &emptypb.Empty{}, err
}
