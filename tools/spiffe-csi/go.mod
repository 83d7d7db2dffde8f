module github.com/nodekit/nodekit/tools/spiffe-csi

go 1.26.5

tool github.com/spiffe/spiffe-csi/cmd/spiffe-csi-driver

// It cannot join tools/csi, whose release of the CSI specification lacks VolumeCondition.
// gRPC and its dependencies are at the versions there, so that they are compiled once.
require (
	github.com/go-logr/logr v1.4.4 // indirect
	github.com/go-logr/zapr v1.3.0 // indirect
	github.com/spiffe/spiffe-csi v0.2.13 // indirect
	go.uber.org/multierr v1.11.0 // indirect
	go.uber.org/zap v1.28.0 // indirect
	golang.org/x/net v0.62.0 // indirect
	golang.org/x/sys v0.49.0 // indirect
	golang.org/x/text v0.43.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260825221802-da73d73af1c5 // indirect
	google.golang.org/grpc v1.83.2 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

require github.com/container-storage-interface/spec v1.12.0 // indirect
