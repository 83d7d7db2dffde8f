package registration_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/nodekit/nodekit/registration"
)

// printer is a handler.
type printer struct{ gone func() }

func (p printer) Register(_ context.Context, plugin registration.Plugin) (func(), error) {
	fmt.Println("registered", plugin.Name, plugin.Versions)
	return func() {
		fmt.Println("deregistered", plugin.Name)
		p.gone()
	}, nil
}

// shyPlugin removes its socket as soon as it is registered.
type shyPlugin struct {
	registerapi.UnimplementedRegistrationServer
	socket string
}

func (shyPlugin) GetInfo(context.Context, *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	return &registerapi.PluginInfo{Type: registerapi.CSIPlugin, Name: "disk.example.com", SupportedVersions: []string{"1.0.0"}}, nil
}

func (p shyPlugin) NotifyRegistrationStatus(context.Context, *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	return &registerapi.RegistrationStatusResponse{}, os.Remove(p.socket)
}

func Example() {
	root, _ := os.MkdirTemp("", "example")
	defer os.RemoveAll(root)
	socket := filepath.Join(root, "plugins_registry", "disk.sock")
	_ = os.Mkdir(filepath.Dir(socket), 0o750)
	listener, err := net.Listen("unix", socket)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	registerapi.RegisterRegistrationServer(server, shyPlugin{socket: socket})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	ctx, stop := context.WithCancel(context.Background())
	handlers := map[registration.Type]registration.Handler{registration.CSIPlugin: printer{gone: stop}}
	watcher, err := registration.New(root, handlers, registration.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(watcher.Run(ctx))
	// Output:
	// registered disk.example.com [1.0.0]
	// deregistered disk.example.com
	// <nil>
}
