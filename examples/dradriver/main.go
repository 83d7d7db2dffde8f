// Dradriver is a DRA driver for imaginary widgets, each of which appears in a
// container as /dev/widget-N and reads like /dev/zero.
//
// It is built on kubeletplugin, as most drivers are, but streams its devices to the
// node agent. So the only right that it needs is to get ResourceClaims. It runs on
// a node of nodekit's; under the stock kubelet, nobody would publish its devices.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/nodekit/nodekit/draplugin/inventory"
)

const driverName = "widget.example.com"

type options struct {
	node, kubeconfig, rootDir, cdiDir string
	widgets                           uint
}

func main() {
	var o options
	flag.StringVar(&o.node, "node-name", "", "the name of this node (required)")
	flag.StringVar(&o.kubeconfig, "kubeconfig", "", "the driver's credentials, if it doesn't run in a pod")
	flag.StringVar(&o.rootDir, "root-dir", "/var/lib/kubelet", "the node agent's root directory")
	flag.StringVar(&o.cdiDir, "cdi-dir", "/var/run/cdi", "where the container runtime looks for CDI specifications")
	flag.UintVar(&o.widgets, "widgets", 4, "how many devices to offer")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, o); err != nil {
		fmt.Fprintln(os.Stderr, "dradriver:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	switch {
	case o.node == "":
		return errors.New("--node-name is required")
	case o.widgets > inventory.MaxDevices:
		return fmt.Errorf("--widgets is more than %d", inventory.MaxDevices)
	}
	config, err := clientcmd.BuildConfigFromFlags("", o.kubeconfig)
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	pluginDir := filepath.Join(o.rootDir, "plugins", driverName)

	// These lines take the place of kubeletplugin's PublishResources. A driver whose
	// devices come and go calls Set again.
	var devices inventory.Server
	if err := devices.Set(inventory.Split(o.node, widgets(o.widgets))); err != nil {
		return err
	}
	stopInventory, err := devices.ServeBeside(filepath.Join(pluginDir, "dra.sock"))
	if err != nil {
		return err
	}
	defer stopInventory()

	failed := make(chan error, 1)
	helper, err := kubeletplugin.Start(ctx, driver{cdiDir: o.cdiDir, failed: failed},
		kubeletplugin.DriverName(driverName),
		kubeletplugin.KubeClient(client),
		kubeletplugin.PluginDataDirectoryPath(pluginDir),
		kubeletplugin.RegistrarDirectoryPath(filepath.Join(o.rootDir, "plugins_registry")),
		kubeletplugin.HealthService(false),
	)
	if err != nil {
		return err
	}
	defer helper.Stop()
	select {
	case <-ctx.Done():
		return nil
	case err := <-failed:
		return err
	}
}
