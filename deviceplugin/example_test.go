package deviceplugin_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/deviceplugin"
	"github.com/nodekit/nodekit/registration"
)

// A container gets a device from a plugin. Package pod/lifecycle calls the hooks in this order.
func Example() {
	check := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	dir, err := os.MkdirTemp("", "devices")
	check(err)
	defer os.RemoveAll(dir)

	// A plugin is usually a DaemonSet. This one has two GPUs.
	socket := filepath.Join(dir, "gpu.sock")
	listener, err := net.Listen("unix", socket)
	check(err)
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, newPlugin("gpu-0 gpu-1"))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	woken := make(chan types.UID, 10)
	devices, err := deviceplugin.New(deviceplugin.Options{Dir: dir, NoSocket: true, Wake: func(pod types.UID) { woken <- pod }})
	check(err)
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- devices.Run(ctx) }()
	defer func() {
		cancel()
		check(<-stopped)
	}()

	// A pod from before a restart is restored, where a new one would go through AdmitPod.
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{
		Name: "train", Resources: v1.ResourceRequirements{Limits: v1.ResourceList{"example.com/gpu": resource.MustParse("1")}},
	}}}}
	pod.UID = "1234"
	devices.RestorePod(ctx, nodekit.RestoreArgs{Pod: pod})

	// Package registration does this for a plugin that it finds. The pod is woken once the devices are listed.
	deregister, err := devices.Register(ctx, registration.Plugin{Name: "example.com/gpu", Endpoint: socket, Versions: []string{api.Version}})
	check(err)
	defer deregister()
	<-woken

	var node v1.Node
	devices.AmendNode(&node)
	fmt.Println("allocatable:", node.Status.Allocatable.Name("example.com/gpu", resource.DecimalSI))

	check(devices.PreparePod(ctx, nodekit.PodArgs{Pod: pod}))
	options := nodekit.ContainerOptions{Annotations: map[string]string{}}
	check(devices.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: pod, Container: &pod.Spec.Containers[0], Options: &options}))
	fmt.Printf("%s=%s\n", options.Env[0].Name, options.Env[0].Value)
	check(devices.ReleasePod(ctx, nodekit.EndArgs{UID: pod.UID}))
	// Output:
	// allocatable: 2
	// GPUS=gpu-0
}
