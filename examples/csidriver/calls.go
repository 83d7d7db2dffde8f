package main

import (
	"context"
	"log"
	"path"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// logCall logs each call and its result. It leaves out the request, which may hold secrets.
func logCall(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	response, err := handle(ctx, request)
	result := status.Convert(err)
	log.Printf("%s %q: %s %s", path.Base(info.FullMethod), volumeOf(request), result.Code(), result.Message())
	return response, err
}

// busyVolumes allows one call at a time to change a volume. Callers try to ensure that too,
// but one that times out or restarts may call again while its first call still runs.
type busyVolumes struct{ ids sync.Map }

func (b *busyVolumes) intercept(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	id := volumeOf(request)
	if id == "" {
		return handle(ctx, request)
	}
	// Stats are read at any time, and must not make a mount fail.
	if _, ok := request.(*csi.NodeGetVolumeStatsRequest); ok {
		return handle(ctx, request)
	}
	if _, busy := b.ids.LoadOrStore(id, nil); busy {
		return nil, status.Errorf(codes.Aborted, "another call for volume %q is running", id)
	}
	defer b.ids.Delete(id)
	return handle(ctx, request)
}

// volumeOf returns the ID of the volume that a request is about, if there is one.
func volumeOf(request any) string {
	switch request := request.(type) {
	case *csi.CreateVolumeRequest:
		return volumeID(request.Name)
	case interface{ GetVolumeId() string }:
		return request.GetVolumeId()
	default:
		return ""
	}
}

// missing is the error for a request that lacks a required field.
func missing(field string) error {
	return status.Errorf(codes.InvalidArgument, "%s is required", field)
}

// internal is the error for a failure of the machine. It is nil if err is.
func internal(err error) error {
	if err == nil {
		return nil
	}
	return status.Error(codes.Internal, err.Error())
}
