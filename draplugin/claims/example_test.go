package claims_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/draplugin/claims"
)

// builtIn is a driver inside the agent. A draplugin.Registry has the usual ones.
type builtIn struct{ drav1.DRAPluginClient }

func (b builtIn) Client(string) (drav1.DRAPluginClient, error)  { return b, nil }
func (builtIn) Health(_, _, _ string) (v1.ResourceHealth, bool) { return v1.ResourceHealth{}, false }
func (builtIn) OnChange(func(string))                           {}

func (builtIn) NodePrepareResources(_ context.Context, in *drav1.NodePrepareResourcesRequest, _ ...grpc.CallOption) (*drav1.NodePrepareResourcesResponse, error) {
	return &drav1.NodePrepareResourcesResponse{Claims: map[string]*drav1.NodePrepareResourceResponse{
		in.GetClaims()[0].GetUid(): {Devices: []*drav1.Device{{PoolName: "node-1", DeviceName: "gpu-0", CdiDeviceIds: []string{"example.com/gpu=0"}}}},
	}}, nil
}

// Package lifecycle makes these calls when the manager is among its hooks.
func Example() {
	ctx := context.Background()
	root, _ := os.MkdirTemp("", "example")
	defer os.RemoveAll(root)
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", UID: "pod-1"}, Spec: v1.PodSpec{
		ResourceClaims: []v1.PodResourceClaim{{Name: "gpu", ResourceClaimName: new("my-gpu")}},
		Containers:     []v1.Container{{Resources: v1.ResourceRequirements{Claims: []v1.ResourceClaim{{Name: "gpu"}}}}},
	}}
	getClaim := func(_ context.Context, namespace, name string) (*resourcev1.ResourceClaim, error) {
		claim := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: "claim-1"}}
		claim.Status.ReservedFor = []resourcev1.ResourceClaimConsumerReference{{UID: pod.UID}}
		claim.Status.Allocation = &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{
			Results: []resourcev1.DeviceRequestAllocationResult{{Driver: "gpu.example.com", Pool: "node-1", Device: "gpu-0"}},
		}}
		return claim, nil
	}

	manager, err := claims.New(root, getClaim, builtIn{}, claims.Options{})
	if err != nil {
		log.Fatal(err)
	}
	if err := manager.PreparePod(ctx, nodekit.PodArgs{Pod: pod}); err != nil {
		log.Fatal(err)
	}
	var options nodekit.ContainerOptions
	err = manager.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: pod, Container: &pod.Spec.Containers[0], Options: &options})
	fmt.Println(options.CDIDevices, err)
	// Output: [example.com/gpu=0] <nil>
}
