package draplugin

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"google.golang.org/grpc"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	healthv1 "k8s.io/kubelet/pkg/apis/dra-health/v1"
	healthv1alpha1 "k8s.io/kubelet/pkg/apis/dra-health/v1alpha1"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"
	drav1beta1 "k8s.io/kubelet/pkg/apis/dra/v1beta1"

	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/internal/unixsocket"
	"github.com/nodekit/nodekit/registration"
)

// instance is one registration of a driver.
type instance struct {
	plugin  registration.Plugin
	ctx     context.Context // lasts as long as the registration
	running sync.WaitGroup
	conn    *grpc.ClientConn
	client  drav1.DRAPluginClient

	// connected is guarded by the registry's lock.
	connected bool

	// The rest belongs to the streams, and outlasts a lost connection.
	health    healthv1.DRAResourceHealthClient // nil if the driver has no such service
	inventory inventorySource
}

func newInstance(plugin registration.Plugin) (*instance, error) {
	if len(plugin.Name) > resourcev1.DriverNameMaxLength || len(validation.IsDNS1123Subdomain(strings.ToLower(plugin.Name))) > 0 {
		return nil, fmt.Errorf("the name must be a DNS name of at most %d bytes", resourcev1.DriverNameMaxLength)
	}
	if plugin.Endpoint == "" {
		return nil, errors.New("the endpoint is empty")
	}
	if err := unixsocket.Check(plugin.Endpoint); err != nil {
		return nil, fmt.Errorf("the endpoint %w", err)
	}
	conn, err := localgrpc.NewClient(plugin.Endpoint)
	if err != nil {
		return nil, err
	}
	in := &instance{plugin: plugin, conn: conn}
	for _, service := range plugin.Versions {
		switch {
		case in.client == nil && service == drav1.DRAPluginService:
			in.client = drav1.NewDRAPluginClient(conn)
		case in.client == nil && service == drav1beta1.DRAPluginService:
			in.client = drav1beta1.V1Beta1ClientWrapper{DRAPluginClient: drav1beta1.NewDRAPluginClient(conn)}
		case in.health == nil && service == healthv1.DRAResourceHealthService:
			in.health = healthv1.NewDRAResourceHealthClient(conn)
		case in.health == nil && service == healthv1alpha1.DRAResourceHealthService:
			in.health = healthv1.V1Alpha1ClientWrapper{Client: healthv1alpha1.NewDRAResourceHealthClient(conn)}
		}
	}
	if in.client == nil {
		conn.Close()
		return nil, fmt.Errorf("it offers %q, but this node needs %s or %s", plugin.Versions, drav1.DRAPluginService, drav1beta1.DRAPluginService)
	}
	return in, nil
}
