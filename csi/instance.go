package csi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/go-logr/logr"
	"google.golang.org/grpc"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/internal/nodelabel"
	"github.com/nodekit/nodekit/internal/unixsocket"
	"github.com/nodekit/nodekit/registration"
)

const (
	getInfo         step = "NodeGetInfo"
	getCapabilities step = "NodeGetCapabilities"

	maxNodeIDLength = 256
)

// instance is one registration of a driver.
type instance struct {
	plugin   registration.Plugin
	conn     *grpc.ClientConn
	client   csiapi.NodeClient
	running  sync.WaitGroup
	observer nodekit.Observer
	// specChanged and limitExceeded wake followLimit.
	specChanged, limitExceeded chan struct{}

	// The manager's lock guards these.
	info         *nodeInfo
	capabilities []capability
	// absence says why it can't be called, or is nil.
	absence error
}

// nodeInfo is what a driver says of the node. It is immutable.
type nodeInfo struct {
	id       string
	topology map[string]string
	// limit is how many of its volumes can be attached. Zero is any number.
	limit int32
}

// connect returns an instance that has given a usable account of the node.
func (m *Manager) connect(ctx context.Context, plugin registration.Plugin) (*instance, error) {
	if err := checkPlugin(plugin); err != nil {
		return nil, err
	}
	conn, err := localgrpc.NewClientOver(m.opts.Dial, plugin.Endpoint)
	if err != nil {
		return nil, err
	}
	in := &instance{plugin: plugin, conn: conn, client: csiapi.NewNodeClient(conn), specChanged: make(chan struct{}, 1), limitExceeded: make(chan struct{}, 1)}
	in.observer = m.opts.Observer
	in.absence = in.errDisconnected()
	if in.info, err = in.askInfo(ctx); err == nil {
		err = m.checkTopology(in.info.topology)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return in, nil
}

func checkPlugin(plugin registration.Plugin) error {
	if err := checkDriverName(plugin.Name); err != nil {
		return err
	}
	isSupported := func(version string) bool { return strings.HasPrefix(strings.TrimPrefix(version, "v"), "1.") }
	if !slices.ContainsFunc(plugin.Versions, isSupported) {
		return fmt.Errorf("it offers versions %.100q, but this node needs 1.x", plugin.Versions)
	}
	if plugin.Endpoint == "" {
		return errors.New("the endpoint is empty")
	}
	if err := unixsocket.Check(plugin.Endpoint); err != nil {
		return fmt.Errorf("the endpoint %w", err)
	}
	return nil
}

func (m *Manager) checkTopology(topology map[string]string) error {
	labels := m.node.Node().Labels
	for _, key := range slices.Sorted(maps.Keys(topology)) {
		if err := nodelabel.Check(key, topology[key]); err != nil {
			return fmt.Errorf("its topology: %w", err)
		}
		if value, ok := labels[key]; ok && value != topology[key] {
			return fmt.Errorf("its topology has %s=%s, which collides with the Node's label of value %q", key, topology[key], value)
		}
	}
	return nil
}

func (in *instance) errDisconnected() error {
	return fmt.Errorf("CSI driver %s is registered, but does not answer at %s", in.plugin.Name, in.plugin.Endpoint)
}

func (in *instance) call(ctx context.Context, name step, request func(context.Context) error) error {
	return session{name: in.plugin.Name, observer: in.observer}.call(ctx, name, nil, request).err
}

func (in *instance) askInfo(ctx context.Context) (*nodeInfo, error) {
	var response *csiapi.NodeGetInfoResponse
	err := in.call(ctx, getInfo, func(ctx context.Context) (err error) {
		// A registrar may be up before its driver, and exits when it is refused.
		response, err = in.client.NodeGetInfo(ctx, &csiapi.NodeGetInfoRequest{}, grpc.WaitForReady(true))
		return err
	})
	if err != nil {
		return nil, err
	}
	if id := response.GetNodeId(); id == "" || len(id) > maxNodeIDLength {
		return nil, fmt.Errorf("%s gave a node ID of %d bytes, and not of 1 to %d", getInfo, len(id), maxNodeIDLength)
	}
	limit := min(max(response.GetMaxVolumesPerNode(), 0), math.MaxInt32)
	return &nodeInfo{response.GetNodeId(), response.GetAccessibleTopology().GetSegments(), int32(limit)}, nil
}

// followConnection keeps the instance's absence true until ctx ends. It asks for the
// capabilities on each new connection, since the driver may have been replaced behind its registrar.
func (m *Manager) followConnection(ctx context.Context, in *instance) {
	var asking sync.WaitGroup
	stopAsking := func() {}
	localgrpc.KeepConnected(ctx, in.conn, func(connected bool) {
		stopAsking()
		asking.Wait()
		absence := in.errDisconnected()
		if connected {
			absence = fmt.Errorf("%s of CSI driver %s has not answered yet", getCapabilities, in.plugin.Name)
		}
		m.changeDriver(in.plugin.Name, func(*driver) { in.absence = absence })
		if connected {
			ctx, cancel := context.WithCancel(ctx)
			stopAsking = cancel
			asking.Go(func() { m.learnCapabilities(ctx, in) })
		}
	})
	stopAsking()
	asking.Wait()
}

func (m *Manager) learnCapabilities(ctx context.Context, in *instance) {
	for retries := retryBackOff.Retrier(); ; {
		var capabilities []capability
		err := in.call(ctx, getCapabilities, func(ctx context.Context) error {
			response, err := in.client.NodeGetCapabilities(ctx, &csiapi.NodeGetCapabilitiesRequest{})
			for _, c := range response.GetCapabilities() {
				capabilities = append(capabilities, c.GetRpc().GetType())
			}
			return err
		})
		m.changeDriver(in.plugin.Name, func(*driver) { in.capabilities, in.absence = capabilities, err })
		if err == nil || retries.Wait(ctx) != nil {
			return
		}
	}
}

// followLimit keeps the limit of attachments current, if the CSIDriver asks for that.
func (m *Manager) followLimit(ctx context.Context, in *instance) {
	for {
		var due <-chan time.Time
		m.change(func() {
			if spec := m.driverObjects[in.plugin.Name]; spec != nil && spec.NodeAllocatableUpdatePeriodSeconds != nil {
				due = time.After(time.Duration(min(*spec.NodeAllocatableUpdatePeriodSeconds, math.MaxInt32)) * time.Second)
			}
		})
		select {
		case <-ctx.Done():
			return
		case <-in.specChanged:
			continue
		case <-in.limitExceeded:
		case <-due:
		}
		fresh, err := in.askInfo(ctx)
		if err != nil {
			logr.FromContextOrDiscard(ctx).V(1).Info("Keeping a CSI driver's last limit of attachments", "err", err)
			continue
		}
		m.changeDriver(in.plugin.Name, func(*driver) {
			if fresh.limit != in.info.limit {
				in.info = &nodeInfo{in.info.id, in.info.topology, fresh.limit}
			}
		})
	}
}

// askForLimit has the driver's limit of attachments read again. The caller holds the lock.
func (m *Manager) askForLimit(name string) {
	for _, in := range m.drivers[name].instances {
		background.Notify(in.limitExceeded)
	}
}
