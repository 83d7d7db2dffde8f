package draplugin

import (
	"context"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"
	drav1beta1 "k8s.io/kubelet/pkg/apis/dra/v1beta1"

	"github.com/nodekit/nodekit/registration"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// namedService answers with its name as a claim's UID.
type namedService struct {
	drav1.UnimplementedDRAPluginServer
	name string
}

func (s namedService) NodePrepareResources(context.Context, *drav1.NodePrepareResourcesRequest) (*drav1.NodePrepareResourcesResponse, error) {
	return &drav1.NodePrepareResourcesResponse{Claims: map[string]*drav1.NodePrepareResourceResponse{s.name: {}}}, nil
}

func (r *rig) expectAnswerFrom(name string) {
	r.t.Helper()
	client, err := r.Client(driverName)
	check.Must(r.t, err)
	reply, err := client.NodePrepareResources(r.t.Context(), &drav1.NodePrepareResourcesRequest{})
	check.Must(r.t, err)
	if _, ok := reply.GetClaims()[name]; !ok {
		r.t.Fatalf("the answer is %v, and not from %s", reply, name)
	}
}

func TestBadRegistrationsAreRefused(t *testing.T) {
	v1 := []string{drav1.DRAPluginService}
	for want, plugin := range map[string]registration.Plugin{
		"the name must be":  {Name: "a,spec.driver=b", Endpoint: "/s", Versions: v1},
		"at most 63 bytes":  {Name: strings.Repeat("a", 64), Endpoint: "/s", Versions: v1},
		"endpoint is empty": {Name: "a", Versions: v1},
		"is abstract":       {Name: "a", Endpoint: "@s", Versions: v1},
		`offers ["1.0.0"]`:  {Name: "a", Endpoint: "/s", Versions: []string{"1.0.0"}},
	} {
		if _, err := newRig(t).Register(t.Context(), plugin); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestDriversOrderChoosesTheVersion(t *testing.T) {
	for _, first := range []string{drav1.DRAPluginService, drav1beta1.DRAPluginService} {
		r := newRig(t)
		r.serve("dra.sock", func(s grpc.ServiceRegistrar) {
			drav1.RegisterDRAPluginServer(s, namedService{name: drav1.DRAPluginService})
			drav1beta1.RegisterDRAPluginServer(s, drav1beta1.V1ServerWrapper{DRAPluginServer: namedService{name: drav1beta1.DRAPluginService}})
		})
		r.register("dra.sock", 0, "v9.DRAPlugin", first, drav1beta1.DRAPluginService)
		r.expect("arrived")
		r.expectAnswerFrom(first)
	}
}

func TestNewestConnectedInstanceLeads(t *testing.T) {
	r := newRig(t)
	serve := func(name string) func() {
		return r.serve(name, func(s grpc.ServiceRegistrar) {
			drav1.RegisterDRAPluginServer(s, namedService{name: name})
			r.inventoryOf(name).Register(s)
		})
	}
	stopOld, stopNew := serve("old"), serve("new")
	deregisterOld := r.register("old", 10)
	r.expect("arrived", "published old")
	deregisterNew := r.register("new", 5)
	r.expect("arrived", "published new")
	r.expectAnswerFrom("new")

	stopNew()
	r.expect("arrived", "published old")
	r.expectAnswerFrom("old")
	stopOld()
	r.expect("departed")
	if _, err := r.Client(driverName); err == nil || !strings.Contains(err.Error(), "does not answer") {
		t.Errorf("with no instance connected, got %v", err)
	}

	serve("new")
	r.expect("arrived", "published new")
	deregisterOld()
	r.expectAnswerFrom("new")
	deregisterNew()
	r.expect("departed")
}

// After a restart, the agent finds the sockets in any order.
func TestAgeOfTheSocketDecidesWhichIsNewer(t *testing.T) {
	newer := &instance{connected: true, plugin: registration.Plugin{Since: time.Unix(2, 0)}}
	older := &instance{connected: true, plugin: registration.Plugin{Since: time.Unix(1, 0)}}
	if newestConnected([]*instance{newer, older}) != newer {
		t.Error("the instance that registered last leads, although it is the older")
	}
}
