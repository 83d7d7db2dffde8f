package config_test

import (
	"fmt"

	"github.com/spf13/pflag"

	"github.com/nodekit/nodekit/node/config"
)

func Example() {
	set := pflag.NewFlagSet("agent", pflag.ExitOnError)
	flags := config.AddFlags(set)
	_ = set.Parse([]string{"--config=testdata/kubeadm.yaml", "--hostname-override=Worker-1", "--max-pods=50", "--runonce"})

	cfg, warnings, err := flags.Load()
	for _, warning := range warnings {
		fmt.Println("warning:", warning)
	}
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(cfg.NodeName, cfg.MaxPods, cfg.CgroupDriver, cfg.RuntimeRequestTimeout.Duration, cfg.ContainerLogMaxBytes)
	// Output:
	// warning: set, but not acted on: runOnce (--runonce)
	// worker-1 50 systemd 2m0s 10485760
}
