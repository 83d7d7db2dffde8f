package registration

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/go-logr/logr"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

const callTimeout = 10 * time.Second

var registerBackOff = backoff.Policy{Initial: 50 * time.Millisecond, Max: 30 * time.Second}

// Type is a kind of plugin.
type Type string

// The types that the protocol defines.
const (
	DRAPlugin    Type = registerapi.DRAPlugin
	CSIPlugin    Type = registerapi.CSIPlugin
	DevicePlugin Type = registerapi.DevicePlugin
)

// Plugin is one instance of a plugin, as it describes itself.
type Plugin struct {
	// Name is shared by the instances that run side by side during an upgrade.
	Name string
	// Endpoint is the path of the socket that has the plugin's own services.
	Endpoint string
	// Versions are what it supports, in its order of preference.
	Versions []string
	// Since is when it made its registration socket. That tells the newer of two
	// instances, even to an agent that started after both.
	Since time.Time
}

// Handler takes in the plugins of one [Type].
type Handler interface {
	// Register is called concurrently for different sockets. An error is passed on
	// to the plugin, and the call is retried. Otherwise ctx lasts until the plugin
	// has gone or the watcher stops, and then deregister is called, once. It should
	// wait for whatever Register started.
	Register(ctx context.Context, plugin Plugin) (deregister func(), err error)
}

var errNoHandler = errors.New("this node does not support plugins of that type")

// serve keeps the plugin behind a socket registered until ctx ends.
func (w *Watcher) serve(ctx context.Context, socket string, file socketFile) {
	log := logr.FromContextOrDiscard(ctx).WithValues("socket", socket)
	ctx = logr.NewContext(ctx, log)
	if err := unixsocket.Check(socket); err != nil {
		log.Error(err, "Ignoring a plugin")
		return
	}
	defer w.count(w.found, socket)()
	var reported string
	for retries := registerBackOff.Retrier(); ; {
		err := w.register(ctx, socket, file)
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, errNoHandler):
			log.Error(err, "Ignoring a plugin")
			return
		case retries.Fresh():
			// A socket exists for a moment before it listens.
			log.V(2).Info("Could not register a plugin at the first attempt", "err", err)
		case err.Error() != reported:
			reported = err.Error()
			log.Error(err, "Could not register a plugin, and will keep trying")
		}
		if retries.Wait(ctx) != nil {
			return
		}
	}
}

// register makes one attempt. If that succeeds, it returns only when ctx ends.
func (w *Watcher) register(ctx context.Context, socket string, file socketFile) error {
	conn, err := localgrpc.NewClient(socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := registerapi.NewRegistrationClient(conn)
	info, err := getInfo(ctx, client)
	if err != nil {
		return err
	}
	// A successor may have answered before the watcher has seen it. It gets a session of its own.
	if now, err := os.Stat(socket); err != nil || !sameSocket(file.info, now) {
		return errors.New("the socket has been replaced or removed")
	}
	handler, ok := w.handlers[Type(info.GetType())]
	if !ok {
		err := fmt.Errorf("%q is a %q: %w", info.GetName(), info.GetType(), errNoHandler)
		return errors.Join(err, notify(ctx, client, err))
	}
	plugin := Plugin{Name: info.GetName(), Endpoint: info.GetEndpoint(), Versions: info.GetSupportedVersions(), Since: file.since}
	if plugin.Endpoint == "" {
		plugin.Endpoint = socket
	}

	pluginCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	deregister, err := handler.Register(pluginCtx, plugin)
	if err != nil {
		return errors.Join(err, notify(ctx, client, err))
	}
	defer func() {
		cancel()
		deregister()
	}()
	if err := notify(ctx, client, nil); err != nil {
		return err
	}
	conn.Close()
	defer w.count(w.registered, socket)()
	logr.FromContextOrDiscard(ctx).V(2).Info("Registered a plugin", "type", info.GetType(), "name", plugin.Name, "endpoint", plugin.Endpoint)
	<-ctx.Done()
	return nil
}

func getInfo(ctx context.Context, client registerapi.RegistrationClient) (*registerapi.PluginInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	info, err := client.GetInfo(ctx, &registerapi.InfoRequest{})
	if err != nil {
		return nil, fmt.Errorf("GetInfo: %w", err)
	}
	return info, nil
}

// notify tells the plugin that it is registered, or why not.
func notify(ctx context.Context, client registerapi.RegistrationClient, refusal error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	status := &registerapi.RegistrationStatus{PluginRegistered: refusal == nil}
	if refusal != nil {
		status.Error = refusal.Error()
	}
	if _, err := client.NotifyRegistrationStatus(ctx, status); err != nil {
		return fmt.Errorf("NotifyRegistrationStatus: %w", err)
	}
	return nil
}
