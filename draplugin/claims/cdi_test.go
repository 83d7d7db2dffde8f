package claims

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

type fakeRuntime struct {
	runtimeapi.RuntimeServiceClient
	name, version, config string
}

func (r fakeRuntime) Version(context.Context, *runtimeapi.VersionRequest, ...grpc.CallOption) (*runtimeapi.VersionResponse, error) {
	return &runtimeapi.VersionResponse{RuntimeName: r.name, RuntimeVersion: r.version}, nil
}

func (r fakeRuntime) Status(context.Context, *runtimeapi.StatusRequest, ...grpc.CallOption) (*runtimeapi.StatusResponse, error) {
	return &runtimeapi.StatusResponse{Info: map[string]string{"config": r.config}}, nil
}

func TestCheckCRI(t *testing.T) {
	for _, test := range []struct{ name, version, config, want string }{
		{"containerd", "v2.4.2", `{"enableCDI":true}`, ""},
		{"containerd", "2.4.2+unknown", `{"enableCDI":null}`, ""},
		{"containerd", "v2.0.0", `{"enableCDI":false}`, "enable_cdi"},
		{"containerd", "v1.7.27-k3s1", `{"enableCDI":true}`, ""},
		{"containerd", "1.7.27", ``, "enable_cdi"},
		{"containerd", "1.6.20~ds1", `{}`, "too old"},
		{"containerd", "", `{}`, "not known"},
		{"cri-o", "1.34.0", ``, ""},
		{"cri-o", "1.27.9", ``, "too old"},
		{"docker", "28.0.0", ``, "not known"},
	} {
		err := CheckCRI(fakeRuntime{name: test.name, version: test.version, config: test.config})(t.Context())
		if test.want == "" {
			check.Must(t, err)
		} else {
			fails(t, err, test.want)
		}
	}
}

func TestOnlyCDIDevicesNeedCDI(t *testing.T) {
	r := newRig(t)
	r.opts.CheckCDI = CheckCRI(fakeRuntime{name: "containerd", version: "1.6.20"})
	r.claim("x", "gpu:g0:a")
	r.claim("y", "nic:n0:a")
	gpu, nic := r.newPod("gpu", "x"), r.newPod("nic", "y")
	check.Must(t, r.preparePod(gpu))
	_, err := r.cdiDevices(gpu)
	fails(t, err, "needs CDI device cdi=g0: containerd 1.6.20 is too old")

	r.tamper = func(reply map[string]*drav1.NodePrepareResourceResponse) { reply["y"].Devices[0].CdiDeviceIds = nil }
	check.Must(t, r.preparePod(nic))
	r.expectDevices(nic)
}
