//go:build e2e

package chaos

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const driverName = "chaos.example.com"

// plugin is a DRA driver that only remembers what it has prepared.
type plugin struct {
	hung     atomic.Bool
	prepared sync.Map // by claim UID
}

func startPlugin(t *testing.T, node *testbed.Node) *plugin {
	p, dir := new(plugin), filepath.Join(node.RootDir, "plugins", driverName)
	check.Must(t, os.MkdirAll(dir, 0o750))
	helper, err := kubeletplugin.Start(t.Context(), p,
		kubeletplugin.DriverName(driverName), kubeletplugin.KubeClient(node.Cluster.Client), kubeletplugin.HealthService(false),
		kubeletplugin.PluginDataDirectoryPath(dir), kubeletplugin.RegistrarDirectoryPath(filepath.Join(node.RootDir, "plugins_registry")))
	check.Must(t, err)
	t.Cleanup(helper.Stop)
	return p
}

func (p *plugin) hang() {
	for p.hung.Load() {
		time.Sleep(10 * time.Millisecond)
	}
}

func (p *plugin) PrepareResourceClaims(_ context.Context, claims []*resourcev1.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	p.hang()
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		p.prepared.Store(claim.UID, claim.Name)
		results[claim.UID] = kubeletplugin.PrepareResult{Devices: []kubeletplugin.Device{{PoolName: "pool", DeviceName: "device"}}}
	}
	return results, nil
}

func (p *plugin) UnprepareResourceClaims(_ context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	p.hang()
	results := map[types.UID]error{}
	for _, claim := range claims {
		p.prepared.Delete(claim.UID)
		results[claim.UID] = nil
	}
	return results, nil
}

func (*plugin) HandleError(context.Context, error, string) {}

func (*plugin) WatchHealthStatus(context.Context, chan<- kubeletplugin.DeviceHealthReport) error {
	return kubeletplugin.ErrHealthNotSupported
}

// createWithClaim plays the scheduler for a pod with a claim of its own.
func createWithClaim(t *testing.T, node *testbed.Node, spec *v1.Pod) *testbed.Pod {
	ctx, client := t.Context(), node.Cluster.Client
	claims := client.ResourceV1().ResourceClaims(node.Cluster.Namespace(t))
	_, err := claims.Create(ctx, &resourcev1.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Name: spec.Name},
		Spec: resourcev1.ResourceClaimSpec{Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{
			{Name: "main", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: "any"}},
		}}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	spec.Spec.ResourceClaims = []v1.PodResourceClaim{{Name: "device", ResourceClaimName: &spec.Name}}
	spec.Spec.Containers[0].Resources.Claims = []v1.ResourceClaim{{Name: "device"}}
	pod := node.Cluster.CreatePod(t, spec)
	_, err = claims.Patch(ctx, spec.Name, types.MergePatchType, fmt.Appendf(nil, `{"status": {
		"allocation": {"devices": {"results": [{"request": "main", "driver": %q, "pool": "pool", "device": "device"}]}},
		"reservedFor": [{"resource": "pods", "name": %q, "uid": %q}]}}`, driverName, pod.Name, pod.UID), metav1.PatchOptions{}, "status")
	check.Must(t, err)
	check.Must(t, client.CoreV1().Pods(pod.Namespace).Bind(ctx, &v1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: v1.ObjectReference{Kind: "Node", Name: node.Name},
	}, metav1.CreateOptions{}))
	return pod
}
