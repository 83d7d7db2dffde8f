package claims

import (
	"context"
	"encoding/json"
	"fmt"

	"k8s.io/apimachinery/pkg/util/version"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// CheckCRI returns an [Options.CheckCDI] for a CRI runtime. CRI has no way to ask,
// and a runtime without CDI starts the container with no device and no error. So
// the check passes only those that are known to have it: containerd from 1.7.2,
// unless enable_cdi is off, and CRI-O from 1.28. It asks each time, because the
// runtime can be replaced under a running agent.
func CheckCRI(runtime runtimeapi.RuntimeServiceClient) func(context.Context) error {
	return func(ctx context.Context) error {
		about, err := runtime.Version(ctx, &runtimeapi.VersionRequest{})
		if err != nil {
			return fmt.Errorf("asking for the runtime's version: %w", err)
		}
		name := about.GetRuntimeName()
		first := map[string]string{"containerd": "1.7.2", "cri-o": "1.28.0"}[name]
		have, err := version.ParseGeneric(about.GetRuntimeVersion())
		switch {
		case first == "" || err != nil:
			return fmt.Errorf("%s %s is not known to support CDI", name, about.GetRuntimeVersion())
		case !have.AtLeast(version.MustParseGeneric(first)):
			return fmt.Errorf("%s %s is too old for CDI, which needs %s", name, about.GetRuntimeVersion(), first)
		case name == "containerd":
			return checkContainerdConfig(ctx, runtime, have)
		}
		return nil
	}
}

func checkContainerdConfig(ctx context.Context, runtime runtimeapi.RuntimeServiceClient, have *version.Version) error {
	status, err := runtime.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return fmt.Errorf("asking for containerd's configuration: %w", err)
	}
	config := struct {
		EnableCDI bool `json:"enableCDI"`
	}{EnableCDI: have.Major() >= 2}
	_ = json.Unmarshal([]byte(status.GetInfo()["config"]), &config) // If it doesn't say, the release's default holds.
	if !config.EnableCDI {
		return fmt.Errorf("containerd %s has CDI turned off; set enable_cdi in its configuration", have)
	}
	return nil
}
