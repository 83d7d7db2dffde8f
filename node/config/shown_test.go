package config

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/nodekit/nodekit/test/testbed/check"
)

const showFlags = "--feature-gates=ComponentFlagz=true"

func TestFlagsAreShownAsTheyAreWritten(t *testing.T) {
	given := map[string]string{
		"cluster-dns":           "10.0.0.10,10.0.0.11",
		"eviction-hard":         "memory.available<100Mi,nodefs.available<5%",
		"fail-swap-on":          "false",
		"log-text-split-stream": "true",
		"node-labels":           "a=1,b=2",
		"register-with-taints":  "a=b:NoSchedule",
		"reserved-memory":       "0:memory=1Gi;1:memory=2Gi",
		"root-dir":              "/data",
		"sync-frequency":        "1m30s",
		"vmodule":               "worker=4,plan*=2",
	}
	args := []string{showFlags}
	for name, value := range given {
		args = append(args, "--"+name+"="+value)
	}
	cfg := mustLoad(t, files{"main": header + "maxPods: 7"}, args...)
	for name, value := range given {
		equal(t, name, cfg.Flags[name], value)
	}
	equal(t, "a file's value and a default", []string{cfg.Flags["max-pods"], cfg.Flags["port"]}, []string{"7", "10250"})
	equal(t, "flags without the gate", mustLoad(t, nil).Flags, nil)
}

func TestShownFlagsHoldNoSecret(t *testing.T) {
	set := pflag.NewFlagSet("agent", pflag.ContinueOnError)
	flags := AddFlags(set)
	set.String("vendor-token", "", "")
	set.String("vendor-default", "hunter2", "")
	set.Bool("vendor-switch", false, "")
	check.Must(t, set.Parse([]string{
		showFlags, "--hostname-override=node", "--vendor-token=hunter2", "--vendor-switch", "--storage-driver-password=hunter2",
		"--manifest-url=https://hunter2:hunter2@pods.test/all?key=hunter2#hunter2", "--manifest-url-header=Authorization:hunter2",
	}))
	cfg, _, err := flags.Load()
	check.Must(t, err)
	if shown := fmt.Sprint(cfg.Flags); strings.Contains(shown, "hunter2") {
		t.Errorf("a secret is shown: %s", shown)
	}
	equal(t, "the URL", cfg.Flags["manifest-url"], "https://redacted@pods.test/all?redacted")
	equal(t, "the header", cfg.Flags["manifest-url-header"], "Authorization:redacted")
	equal(t, "the switch", cfg.Flags["vendor-switch"], "true")
	equal(t, "the header in force", cfg.StaticPodURLHeader["Authorization"], []string{"hunter2"})
}
