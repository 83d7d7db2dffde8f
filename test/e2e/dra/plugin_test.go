//go:build e2e

package dra

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/dynamic-resource-allocation/resourceslice"
	cdi "tags.cncf.io/container-device-interface/specs-go"
)

// driverVar holds a pluginConfig, and makes the test binary a driver.
const driverVar = "NODEKIT_TEST_DRA_DRIVER"

const pollInterval = 20 * time.Millisecond

// step is a point in a call at which a test can hold the driver.
type step string

const (
	beforePrepare   step = "before-prepare"
	afterPrepare    step = "after-prepare"
	beforeUnprepare step = "before-unprepare"
	afterUnprepare  step = "after-unprepare"
)

// pluginConfig is also the plugin: an ordinary driver on upstream's kubeletplugin,
// which publishes its own devices and knows nothing of nodekit. A test steers and
// watches it through files in Dir.
type pluginConfig struct {
	Name, Node, Kubeconfig string
	RootDir, CDIDir, Dir   string
	// Instance tells apart the instances of an upgrade.
	Instance types.UID
	BetaOnly bool
}

// pluginDevices are what the plugin publishes.
var pluginDevices = []string{"gadget-0", "gadget-1", "gadget-2", "gadget-3"}

func runPlugin(encoded string) error {
	var p pluginConfig
	if err := json.Unmarshal([]byte(encoded), &p); err != nil {
		return err
	}
	config, err := clientcmd.BuildConfigFromFlags("", p.Kubeconfig)
	if err != nil {
		return err
	}
	dataDir := filepath.Join(p.RootDir, "plugins", p.Name)
	if err := os.MkdirAll(dataDir, 0o750); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	helper, err := kubeletplugin.Start(ctx, p,
		kubeletplugin.DriverName(p.Name), kubeletplugin.NodeName(p.Node),
		kubeletplugin.KubeClient(kubernetes.NewForConfigOrDie(config)),
		kubeletplugin.PluginDataDirectoryPath(dataDir),
		kubeletplugin.RegistrarDirectoryPath(filepath.Join(p.RootDir, "plugins_registry")),
		kubeletplugin.RollingUpdate(p.Instance), kubeletplugin.Serialize(false),
		kubeletplugin.NodeV1(!p.BetaOnly), kubeletplugin.HealthV1(!p.BetaOnly),
	)
	if err != nil {
		return err
	}
	defer helper.Stop()
	var slice resourceslice.Slice
	for _, name := range pluginDevices {
		slice.Devices = append(slice.Devices, resourcev1.Device{Name: name})
	}
	if err := helper.PublishResources(ctx, resourceslice.DriverResources{
		Pools: map[string]resourceslice.Pool{p.Node: {Slices: []resourceslice.Slice{slice}}},
	}); err != nil && ctx.Err() == nil {
		return err
	}
	for ; ctx.Err() == nil; time.Sleep(pollInterval) {
		if helper.RegistrationStatus().GetPluginRegistered() {
			if err := p.note("registered"); err != nil {
				return err
			}
			<-ctx.Done()
		}
	}
	return nil
}

func (p pluginConfig) specPath(claim types.UID) string {
	return filepath.Join(p.CDIDir, fmt.Sprintf("%s-%s.json", p.Name, claim))
}

func (p pluginConfig) cdiName(claim types.UID, device string) string {
	return fmt.Sprintf("%s/claim=%s-%s", p.Name, claim, device)
}

// note adds a line to the plugin's journal.
func (p pluginConfig) note(line string) error {
	file, err := os.OpenFile(filepath.Join(p.Dir, "journal"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, line)
	return errors.Join(err, file.Close())
}

// reach notes the step, and stays there while the test holds it or until the caller has gone.
func (p pluginConfig) reach(ctx context.Context, s step, claim types.UID) error {
	err := p.note(fmt.Sprint(s, " ", claim))
	for ; err == nil && exists(filepath.Join(p.Dir, string(s))); err = ctx.Err() {
		time.Sleep(pollInterval)
	}
	return err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (p pluginConfig) PrepareResourceClaims(ctx context.Context, claims []*resourcev1.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		if err := p.reach(ctx, beforePrepare, claim.UID); err != nil {
			return nil, err
		}
		var devices []kubeletplugin.Device
		spec := cdi.Spec{Version: "0.5.0", Kind: p.Name + "/claim"}
		for _, r := range claim.Status.Allocation.Devices.Results {
			spec.Devices = append(spec.Devices, cdi.Device{Name: fmt.Sprintf("%s-%s", claim.UID, r.Device), ContainerEdits: cdi.ContainerEdits{
				DeviceNodes: []*cdi.DeviceNode{{Path: "/dev/" + r.Device, HostPath: "/dev/zero"}},
			}})
			devices = append(devices, kubeletplugin.Device{
				Requests: []string{r.Request}, PoolName: r.Pool, DeviceName: r.Device, CDIDeviceIDs: []string{p.cdiName(claim.UID, r.Device)},
			})
		}
		data, err := json.Marshal(spec)
		staged := filepath.Join(p.CDIDir, string(claim.UID)+".staged")
		err = errors.Join(err, os.WriteFile(staged, data, 0o644), os.Rename(staged, p.specPath(claim.UID)), p.reach(ctx, afterPrepare, claim.UID))
		results[claim.UID] = kubeletplugin.PrepareResult{Devices: devices, Err: err}
	}
	return results, nil
}

func (p pluginConfig) UnprepareResourceClaims(ctx context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	results := map[types.UID]error{}
	for _, claim := range claims {
		if err := p.reach(ctx, beforeUnprepare, claim.UID); err != nil {
			return nil, err
		}
		results[claim.UID] = errors.Join(os.RemoveAll(p.specPath(claim.UID)), p.reach(ctx, afterUnprepare, claim.UID))
	}
	return results, nil
}

// WatchHealthStatus calls a device unhealthy while Dir has a file of its name.
func (p pluginConfig) WatchHealthStatus(ctx context.Context, reports chan<- kubeletplugin.DeviceHealthReport) error {
	for ; ; time.Sleep(10 * pollInterval) {
		var report kubeletplugin.DeviceHealthReport
		for _, name := range pluginDevices {
			health := kubeletplugin.DeviceHealth{PoolName: p.Node, DeviceName: name, Health: kubeletplugin.HealthStatusHealthy, LastUpdated: time.Now()}
			if exists(filepath.Join(p.Dir, name)) {
				health.Health, health.Message = kubeletplugin.HealthStatusUnhealthy, "too hot"
			}
			report.Devices = append(report.Devices, health)
		}
		select {
		case reports <- report:
		case <-ctx.Done():
			return nil
		}
	}
}

func (pluginConfig) HandleError(_ context.Context, err error, what string) {
	fmt.Fprintf(os.Stderr, "%s: %v\n", what, err)
}
