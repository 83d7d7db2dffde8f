// Csidriver is a CSI driver whose volumes are sparse files in a directory. It attaches them to loop
// devices, and offers them as raw block devices or with ext4.
//
// One process serves the Identity, Controller and Node services, for the volumes of its own node.
// It keeps no state: the files and the kernel say what is attached and mounted, so it may be killed,
// and the machine may reboot, at any time. It needs root, losetup, blkid and e2fsprogs. Growing a
// mounted file system also needs CAP_SYS_RESOURCE.
//
// As with most drivers, node-driver-registrar announces it to the node agent:
//
//	socket=/var/lib/kubelet/plugins/loop.nodekit.example/csi.sock
//	csidriver -endpoint $socket -node $(hostname) -dir /var/lib/loop-volumes &
//	csi-node-driver-registrar --csi-address $socket --kubelet-registration-path $socket \
//		--plugin-registration-path /var/lib/kubelet/plugins_registry
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
)

const (
	driverName = "loop.nodekit.example"
	// topologyKey has a node's name as its value, since a volume is a file on one node.
	topologyKey = driverName + "/node"
)

type options struct{ endpoint, node, dir string }

func main() {
	var o options
	flag.StringVar(&o.endpoint, "endpoint", "/var/lib/kubelet/plugins/"+driverName+"/csi.sock", "the socket to serve on, with or without unix://")
	flag.StringVar(&o.node, "node", "", "the name of this node (required)")
	flag.StringVar(&o.dir, "dir", "", "the directory for the volumes' files (required)")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, o); err != nil {
		fmt.Fprintln(os.Stderr, "csidriver:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	switch {
	case o.node == "":
		return errors.New("-node is required")
	case o.dir == "":
		return errors.New("-dir is required")
	}
	images, err := openImages(o.dir)
	if err != nil {
		return err
	}
	listener, err := listen(strings.TrimPrefix(o.endpoint, "unix://"))
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(logCall, new(busyVolumes).intercept))
	csi.RegisterIdentityServer(server, identity{})
	csi.RegisterControllerServer(server, controller{node: o.node, images: images})
	csi.RegisterNodeServer(server, newNode(o.node, images))

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case <-ctx.Done():
		server.GracefulStop()
		return nil
	case err := <-failed:
		return err
	}
}

// listen replaces the socket that a killed driver has left.
func listen(path string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	return net.Listen("unix", path)
}

func topologyOf(node string) *csi.Topology {
	return &csi.Topology{Segments: map[string]string{topologyKey: node}}
}
