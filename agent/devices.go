package agent

import (
	"context"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"

	"github.com/nodekit/nodekit/deviceplugin"
	"github.com/nodekit/nodekit/draplugin"
	"github.com/nodekit/nodekit/draplugin/claims"
	"github.com/nodekit/nodekit/draplugin/slicesync"
	"github.com/nodekit/nodekit/node/podresources"
	"github.com/nodekit/nodekit/registration"
)

// addDevicePlugins gives pods the devices that they ask for as extended resources.
func (b *Builder) addDevicePlugins(context.Context) (err error) {
	options := deviceplugin.Options{
		Dir:      b.opts.DevicePluginDir,
		NoSocket: b.opts.NoLocalSockets,
		RootDir:  b.Config.RootDir,
		Runtime:  b.CRI,
		Affinity: b.affinity,

		NodeChanged: b.Node.Wake,
		Wake:        b.Control.Wake,
		EndPod:      b.Control.EndPod,
		Recorder:    b.Recorder,
		Observer:    b.Observers,
		Dial:        b.opts.Dial,
	}
	if options.Dir == "" && b.opts.Unprivileged {
		options.Dir = filepath.Join(b.Config.RootDir, "device-plugins")
	}
	if b.Devices, err = deviceplugin.New(options); err != nil {
		return err
	}
	b.AddHook(b.Devices)
	b.Server.AddHealthCheck("device-plugin", b.Devices.Healthy)
	b.OnStart(func(ctx context.Context) error {
		type manager interface {
			AmendNode(*v1.Node)
			Load(context.Context) error
		}
		devices, ok := b.Hook(DevicePluginHook).(manager)
		if !ok {
			return nil
		}
		b.Node.Amend(devices.AmendNode)
		return devices.Load(ctx)
	})
	return nil
}

// addClaims finds DRA drivers, publishes their devices and prepares pods' claims.
func (b *Builder) addClaims(context.Context) error {
	cfg := b.Config
	options := draplugin.Options{Recorder: b.Recorder}
	var getClaim claims.Getter
	if b.API != nil {
		client, err := resourcev1.NewForConfig(b.API)
		if err != nil {
			return err
		}
		client = resourcev1.New(b.timed(client.RESTClient()))
		getClaim = func(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
			return client.ResourceClaims(namespace).Get(ctx, name, metav1.GetOptions{})
		}
		publisher, err := slicesync.New(cfg.NodeName, client.ResourceSlices(), b.Client.Nodes(), slicesync.Options{})
		if err != nil {
			return err
		}
		options.Publisher = publisher
		b.AddComponent(publisher)
	}
	drivers, err := draplugin.New(cfg.NodeName, options)
	if err != nil {
		return err
	}
	b.PluginHandlers[registration.DRAPlugin] = drivers

	b.claims, err = claims.New(cfg.RootDir, getClaim, drivers, claims.Options{
		Wake:     b.Control.Wake,
		Runtime:  b.Runtime,
		CheckCDI: claims.CheckCRI(b.CRI.RuntimeService()),
	})
	if err != nil {
		return err
	}
	b.AddHook(b.claims)
	// Another agent may have had the root directory until now.
	b.OnStart(func(context.Context) error { return b.claims.Reload() })
	return nil
}

// addPodResources tells local agents which CPUs, memory and devices each pod has.
func (b *Builder) addPodResources(context.Context) error {
	if b.opts.NoLocalSockets {
		return nil
	}
	server, err := podresources.New(podresources.SocketPath(b.Config.RootDir), b.Pods, podresources.Options{
		CPUs: b.CPUs, Memory: b.Memory, Devices: b.Devices, Claims: b.claims, Observer: b.Observers,
	})
	if err != nil {
		return err
	}
	b.AddComponent(server)
	return nil
}
