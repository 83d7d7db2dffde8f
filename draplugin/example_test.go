package draplugin_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit/draplugin"
	"github.com/nodekit/nodekit/registration"
)

// A registration.Watcher usually makes the call to Register.
func Example() {
	dir, _ := os.MkdirTemp("", "example")
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", filepath.Join(dir, "dra.sock"))
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	drivers, err := draplugin.New("node-1", draplugin.Options{})
	if err != nil {
		log.Fatal(err)
	}
	changes := make(chan error, 2)
	drivers.OnChange(func(driver string) {
		_, err := drivers.Client(driver)
		changes <- err
	})
	deregister, err := drivers.Register(context.Background(), registration.Plugin{
		Name: "gpu.example.com", Endpoint: listener.Addr().String(), Versions: []string{drav1.DRAPluginService},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(<-changes)
	deregister()
	fmt.Println(<-changes)
	// Output:
	// <nil>
	// DRA driver gpu.example.com is not registered
}
