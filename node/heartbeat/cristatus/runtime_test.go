package cristatus

import (
	"fmt"
	"net/netip"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestRuntime(t *testing.T) {
	fake := critest.Start(critest.Options{
		Handlers: []*runtimeapi.RuntimeHandler{{Name: "runc", Features: &runtimeapi.RuntimeHandlerFeatures{RecursiveReadOnlyMounts: true}}, {Name: ""}},
		Features: &runtimeapi.RuntimeFeatures{SupplementalGroupsPolicy: true},
	})
	defer fake.Close()
	fake.SetCondition(&runtimeapi.RuntimeCondition{Type: runtimeapi.NetworkReady, Reason: "NoCNI", Message: "not yet"})
	fake.AddImage(&runtimeapi.Image{Id: "sha256:1", RepoTags: []string{"b:1", "a:1"}, RepoDigests: []string{"c@sha256:2"}, Size: 7})
	runtime := Runtime(fake.Client())

	status, err := runtime.Status(t.Context())
	check.Equal(t, "error", err, nil)
	check.Equal(t, "runtime", status.NotReady, nil)
	check.Equal(t, "network", fmt.Sprint(status.NetworkNotReady), "NetworkReady=false reason:NoCNI message:not yet")
	check.Equal(t, "handlers", status.Handlers, []v1.NodeRuntimeHandler{
		{Name: "", Features: &v1.NodeRuntimeHandlerFeatures{RecursiveReadOnlyMounts: new(false), UserNamespaces: new(false)}},
		{Name: "runc", Features: &v1.NodeRuntimeHandlerFeatures{RecursiveReadOnlyMounts: new(true), UserNamespaces: new(false)}},
	})
	check.Equal(t, "features", status.Features, &v1.NodeFeatures{SupplementalGroupsPolicy: new(true)})

	images, err := runtime.(heartbeat.ImageLister).Images(t.Context())
	check.Equal(t, "error", err, nil)
	check.Equal(t, "images", images, []v1.ContainerImage{{Names: []string{"c@sha256:2", "a:1", "b:1"}, SizeBytes: 7}})

	check.Equal(t, "error", runtime.(heartbeat.PodCIDRSetter).SetPodCIDRs(t.Context(), []netip.Prefix{netip.MustParsePrefix("10.1.0.0/24"), netip.MustParsePrefix("fd01::/64")}), nil)
	check.Equal(t, "pod CIDR", fake.PodCIDR(), "10.1.0.0/24,fd01::/64")

	fake.Down()
	if _, err := runtime.Status(t.Context()); err == nil {
		t.Error("a runtime that is down has a status")
	}
}
