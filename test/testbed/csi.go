package testbed

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed/internal/loopdev"
)

const (
	// LoopDriverName is the name of examples/csidriver.
	LoopDriverName = "loop.nodekit.example"
	// LoopTopologyKey is the label that it gives a node. The value is the node's name.
	LoopTopologyKey = LoopDriverName + "/node"

	loopDriverPackage = "./examples/csidriver"
)

// LoopDriver is examples/csidriver on one node. Its volumes are files, on loop devices.
type LoopDriver struct {
	// Driver logs a line for each call, such as: NodeStageVolume "vol-…": OK
	Driver *Daemon
	// Registrar is its node-driver-registrar.
	Registrar *Daemon
	// Socket is the path that the driver serves on.
	Socket string
	// Dir holds a file for each volume, named after its handle with ".img" added.
	Dir string
	// Conn is a connection to the driver, which comes back after a restart.
	Conn *grpc.ClientConn

	node *Node
}

// StartLoopDriver runs the driver and its registrar, and waits until the driver answers. To wait for
// the agent too, use [Node.WaitCSIDriver].
//
// An empty dir means one that goes with the node. Nodes that are given the same [HostDir] can use each
// other's volumes; then a volume's loop device outlasts [Node.Reboot].
//
// It creates no CSIDriver object, so volumes need attaching unless the test makes one that says
// otherwise; see [Cluster.StartAttacher].
func StartLoopDriver(t TB, node *Node, dir string) *LoopDriver {
	t.Helper()
	if dir == "" {
		dir = filepath.Join(node.machine.Dir, "volumes")
	}
	d := &LoopDriver{Socket: filepath.Join(node.RootDir, "plugins", LoopDriverName, "csi.sock"), Dir: dir, node: node}
	d.Driver = node.StartDaemon(t, "csidriver", Build(t, loopDriverPackage), "-endpoint", d.Socket, "-node", node.Name, "-dir", dir)

	var err error
	d.Conn, err = grpc.NewClient("unix://"+d.Socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: pollInterval(), MaxDelay: pollInterval(), Multiplier: 1},
			MinConnectTimeout: patience(),
		}))
	must(t, err)
	t.Cleanup(func() { d.Conn.Close() })
	eventually(t, "the CSI driver to answer", d.Driver.process.Load(), func(ctx context.Context) error {
		_, err := csi.NewIdentityClient(d.Conn).Probe(ctx, &csi.ProbeRequest{}, grpc.WaitForReady(false))
		return err
	})
	d.Registrar = node.StartRegistrar(t, LoopDriverName, d.Socket)
	return d
}

// StartRegistrar runs node-driver-registrar for the CSI driver that serves on a socket. The driver's
// name is only for that of the log. A registrar exits if the agent refuses its driver.
func (n *Node) StartRegistrar(t TB, driver, socket string) *Daemon {
	t.Helper()
	registry := filepath.Join(n.RootDir, "plugins_registry")
	must(t, os.MkdirAll(registry, 0o750))
	return n.StartDaemon(t, driver+"-registrar", tool(t, "bin/csi-node-driver-registrar"),
		"--csi-address="+socket,
		"--kubelet-registration-path="+socket,
		"--plugin-registration-path="+registry,
		"--timeout="+patience().String())
}

// WaitCSIDriver waits until the node's CSINode lists the driver.
func (n *Node) WaitCSIDriver(t TB, driver string) {
	t.Helper()
	csiNodes := n.cluster(t).Client.StorageV1().CSINodes()
	eventually(t, driver+" to be registered on "+n.Name, n.agent.Load(), func(ctx context.Context) error {
		csiNode, err := csiNodes.Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		for _, entry := range csiNode.Spec.Drivers {
			if entry.Name == driver {
				return nil
			}
		}
		return fmt.Errorf("the drivers are %v", csiNode.Spec.Drivers)
	})
}

// CreateVolume has the driver make a volume of a size such as "16Mi". It returns a PersistentVolume for
// it, which the test may edit and create: ReadWriteOnce, with a new name, no class and no node affinity.
func (d *LoopDriver) CreateVolume(t TB, size string, mode v1.PersistentVolumeMode) *v1.PersistentVolume {
	t.Helper()
	quantity, err := resource.ParseQuantity(size)
	must(t, err)
	ctx, cancel := patient()
	defer cancel()
	volume, err := d.createVolume(ctx, "pv-"+strings.ToLower(rand.Text()[:10]), quantity, mode)
	must(t, err)
	return volume
}

func (d *LoopDriver) createVolume(ctx context.Context, name string, size resource.Quantity, mode v1.PersistentVolumeMode) (*v1.PersistentVolume, error) {
	source := &v1.CSIPersistentVolumeSource{Driver: LoopDriverName}
	capability := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}
	if mode == v1.PersistentVolumeBlock {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	} else {
		source.FSType = "ext4"
		capability.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: source.FSType}}
	}
	created, err := csi.NewControllerClient(d.Conn).CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name:               name,
		CapacityRange:      &csi.CapacityRange{RequiredBytes: size.Value()},
		VolumeCapabilities: []*csi.VolumeCapability{capability},
	})
	if err != nil {
		return nil, err
	}
	source.VolumeHandle = created.Volume.VolumeId
	return &v1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: v1.PersistentVolumeSpec{
			PersistentVolumeSource: v1.PersistentVolumeSource{CSI: source},
			Capacity:               storage(created.Volume.CapacityBytes),
			AccessModes:            []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
			VolumeMode:             &mode,
		},
	}, nil
}

func storage(bytes int64) v1.ResourceList {
	return v1.ResourceList{v1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
}

// LoopDevices returns the paths of the loop devices on the driver's files, and of those that an
// agent has stacked on them.
func (d *LoopDriver) LoopDevices(t TB) []string {
	t.Helper()
	devices, err := loopdev.Below(d.Dir)
	must(t, err)
	return devices
}
