package csi_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"sync"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/nodekit/nodekit/csi"
	"github.com/nodekit/nodekit/registration"
)

func Example() {
	root, err := os.MkdirTemp("", "csi")
	check(err)
	defer os.RemoveAll(root)
	client := fake.NewClientset(&storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: "scratch.example.com"},
		Spec:       storagev1.CSIDriverSpec{VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral}},
	})
	dial, stopDriver := serveDriver()
	defer stopDriver()

	volumes, err := csi.New("node-1", client.CoreV1(), client.StorageV1(), plainNode{}, csi.Options{RootDir: root, Dial: dial})
	check(err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { check(volumes.Run(ctx)) })
	defer running.Wait()
	defer cancel()

	// On a real node, a registration.Watcher does this.
	deregister, err := volumes.Register(ctx, registration.Plugin{Name: "scratch.example.com", Endpoint: "/csi.sock", Versions: []string{"1.0.0"}})
	check(err)
	defer deregister()

	volume := v1.Volume{Name: "work", VolumeSource: v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: "scratch.example.com"}}}
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", UID: "1"}, Spec: v1.PodSpec{Volumes: []v1.Volume{volume}}}
	published, err := volumes.Publish(ctx, pod, &volume, nil)
	check(err) // An agent would report it and call again, since the work goes on.
	fmt.Println("containers get", strings.TrimPrefix(published.Path, root))
	check(volumes.UnpublishPod(ctx, pod.UID))
	// Output:
	// the driver publishes
	// containers get /pods/1/volumes/kubernetes.io~csi/work/mount
	// the driver unpublishes
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// plainNode stands in for a heartbeat.Heartbeat. It will do while nothing is attached.
type plainNode struct{}

func (plainNode) Node() *v1.Node { return &v1.Node{} }
func (plainNode) Wake()          {}

func (n plainNode) Await(ctx context.Context, condition func(*v1.Node) bool) error {
	if !condition(n.Node()) {
		<-ctx.Done()
	}
	return ctx.Err()
}

// scratchDriver gives each pod an empty directory.
type scratchDriver struct{ csiapi.UnimplementedNodeServer }

func serveDriver() (dial func(context.Context, string, string) (net.Conn, error), stop func()) {
	listener, server := bufconn.Listen(1<<16), grpc.NewServer()
	csiapi.RegisterNodeServer(server, scratchDriver{})
	go func() { _ = server.Serve(listener) }()
	return func(ctx context.Context, _, _ string) (net.Conn, error) { return listener.DialContext(ctx) }, server.Stop
}

func (scratchDriver) NodeGetInfo(context.Context, *csiapi.NodeGetInfoRequest) (*csiapi.NodeGetInfoResponse, error) {
	return &csiapi.NodeGetInfoResponse{NodeId: "node-1"}, nil
}

func (scratchDriver) NodeGetCapabilities(context.Context, *csiapi.NodeGetCapabilitiesRequest) (*csiapi.NodeGetCapabilitiesResponse, error) {
	return &csiapi.NodeGetCapabilitiesResponse{}, nil
}

func (scratchDriver) NodePublishVolume(_ context.Context, r *csiapi.NodePublishVolumeRequest) (*csiapi.NodePublishVolumeResponse, error) {
	fmt.Println("the driver publishes")
	return &csiapi.NodePublishVolumeResponse{}, os.MkdirAll(r.TargetPath, 0o750)
}

func (scratchDriver) NodeUnpublishVolume(_ context.Context, r *csiapi.NodeUnpublishVolumeRequest) (*csiapi.NodeUnpublishVolumeResponse, error) {
	fmt.Println("the driver unpublishes")
	return &csiapi.NodeUnpublishVolumeResponse{}, os.RemoveAll(r.TargetPath)
}
