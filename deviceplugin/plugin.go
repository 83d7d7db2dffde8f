package deviceplugin

import (
	"context"
	"fmt"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

const (
	connectTimeout = 10 * time.Second
	// maxListBytes replaces gRPC's 4 MiB, which 100,000 devices with UUIDs exceed.
	maxListBytes = 64 << 20
)

// endpoint is where a plugin serves a resource.
type endpoint struct {
	resource v1.ResourceName
	path     string
}

// operation describes a call to the plugin, for an observer.
func (e endpoint) operation(method string) nodekit.Operation {
	return nodekit.Operation{Kind: nodekit.OperationDevicePlugin, Name: method, Subject: string(e.resource), Provider: string(e.resource)}
}

// plugin is one registration.
type plugin struct {
	endpoint
	since   time.Time
	conn    *grpc.ClientConn
	client  pluginapi.DevicePluginClient
	options *pluginapi.DevicePluginOptions
	// replaces is an earlier session at the same endpoint. It serves until this one can.
	replaces *session
	// inventory is guarded by the manager's lock.
	inventory inventory
}

func (m *Manager) connect(ctx context.Context, at endpoint, since time.Time) (*plugin, error) {
	if !isExtended(at.resource) {
		return nil, fmt.Errorf("%.317q is not the name of an extended resource, such as example.com/gpu", at.resource)
	}
	if err := unixsocket.Check(at.path); err != nil {
		return nil, fmt.Errorf("the endpoint of %s: %w", at.resource, err)
	}
	conn, err := localgrpc.NewClientOver(m.opts.Dial, at.path)
	if err != nil {
		return nil, err
	}
	p := &plugin{endpoint: at, since: since, conn: conn, client: pluginapi.NewDevicePluginClient(conn)}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	err = observe.Do(ctx, m.opts.Observer, at.operation("GetDevicePluginOptions"), func(ctx context.Context) (err error) {
		p.options, err = p.client.GetDevicePluginOptions(ctx, &pluginapi.Empty{}, grpc.WaitForReady(true))
		return err
	})
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("the plugin of %s at %s: GetDevicePluginOptions: %w", at.resource, at.path, err)
	}
	return p, nil
}

// follow keeps track of a plugin's devices until ctx ends or the plugin is no longer there.
func (m *Manager) follow(ctx context.Context, p *plugin, isThere func() bool) {
	defer p.conn.Close()
	defer p.endReplaced()
	log := logr.FromContextOrDiscard(ctx).WithValues("resource", p.resource, "endpoint", p.path)
	log.Info("Registered a device plugin")
	retries := backoff.Policy{Initial: 250 * time.Millisecond, Max: 30 * time.Second}.Retrier()
	for {
		began := time.Now()
		err := m.watch(ctx, p)
		m.leave(p)
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > retries.Max {
			retries.Reset()
		}
		if retries.Fresh() {
			log.Error(err, "A device plugin has stopped listing its devices")
		}
		if retries.Wait(ctx) != nil || !isThere() {
			return
		}
	}
}

func (m *Manager) watch(ctx context.Context, p *plugin) error {
	stream, err := p.client.ListAndWatch(ctx, &pluginapi.Empty{}, grpc.MaxCallRecvMsgSize(maxListBytes))
	if err != nil {
		return err
	}
	for {
		list, err := stream.Recv()
		if err != nil {
			return err
		}
		m.list(p, inventoryOf(list.Devices))
		p.endReplaced()
	}
}

func (p *plugin) endReplaced() {
	if p.replaces != nil {
		p.replaces.end()
		p.replaces = nil
	}
}

// inventory is a plugin's list of devices. It is immutable.
type inventory struct {
	// ids are in the plugin's order.
	ids          []string
	devices      map[string]device
	healthyCount int
}

type device struct {
	healthy bool
	nodes   nodekit.NUMANodes
}

// inventoryOf counts an ID once. If it is listed twice, it is healthy only if both say so.
func inventoryOf(list []*pluginapi.Device) inventory {
	inv := inventory{devices: make(map[string]device, len(list))}
	for _, listed := range list {
		d, seen := inv.devices[listed.GetID()]
		if !seen {
			inv.ids = append(inv.ids, listed.GetID())
		}
		d.healthy = listed.GetHealth() == pluginapi.Healthy && (d.healthy || !seen)
		for _, node := range listed.GetTopology().GetNodes() {
			d.nodes |= nodekit.NUMANode(int(node.GetID()))
		}
		inv.devices[listed.GetID()] = d
	}
	for _, d := range inv.devices {
		if d.healthy {
			inv.healthyCount++
		}
	}
	return inv
}

func (inv inventory) healthy() []string {
	ids := make([]string, 0, inv.healthyCount)
	for _, id := range inv.ids {
		if inv.devices[id].healthy {
			ids = append(ids, id)
		}
	}
	return ids
}
