//go:build e2e

package node

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/spf13/pflag"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"

// With the stock kubelet as the agent, this shows that package config has its defaults and its
// order of precedence.
func TestConfigzIsWhatPackageConfigLoads(t *testing.T) {
	t.Parallel()
	dropIns := t.TempDir()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Stopped: true,
		Config: func(c *kubeletconfig.KubeletConfiguration) {
			c.EvictionHard = nil
			c.ClusterDNS = []string{"192.0.2.1", "192.0.2.2"}
			c.KubeReserved = map[string]string{"cpu": "100m", "memory": "100Mi"}
			c.MaxPods, c.PodsPerCore = 20, 30
			c.StaticPodPath = "manifests"
		},
		Flags: []string{"--config-dir=" + dropIns, "--max-pods=23", "--system-reserved=cpu=10m"},
	})
	writeFile(t, filepath.Join(dropIns, "10-first.conf"), header+`
maxPods: 21
clusterDomain: first.test
clusterDNS: [192.0.2.3]
podsPerCore: 0
cpuCFSQuota: false
kubeReserved: {memory: 200Mi}
systemReserved: {memory: 1Mi}
evictionHard: {nodefs.available: 0%, imagefs.available: 0%}
`)
	writeFile(t, filepath.Join(dropIns, "9-later/a.conf"), header+"clusterDomain: later.test\nsyncFrequency: 0s\n")
	writeFile(t, filepath.Join(dropIns, "99.conf.bak"), header+"clusterDomain: backup.test\n")
	node.StartAgent(t)

	response, err := node.HTTPClient(t, "admin", "system:masters").Get(node.URL() + "/configz")
	check.Must(t, err)
	defer response.Body.Close()
	var served struct {
		Config kubeletconfig.KubeletConfiguration `json:"kubeletconfig"`
	}
	if err := json.NewDecoder(response.Body).Decode(&served); err != nil {
		t.Fatalf("/configz answered %s: %v", response.Status, err)
	}
	got := served.Config
	check.Equal(t, "settings", fmt.Sprint(got.MaxPods, got.PodsPerCore, *got.CPUCFSQuota, got.ClusterDNS, got.ClusterDomain, got.KubeReserved, got.SystemReserved),
		"23 0 false [192.0.2.3]later.testmap[cpu:100m memory:200Mi] map[cpu:10m]")

	set := pflag.NewFlagSet("agent", pflag.ContinueOnError)
	flags := config.AddFlags(set)
	check.Must(t, set.Parse(node.Flags))
	loaded, _, err := flags.Load()
	check.Must(t, err)
	var differing []string
	if testbed.IsKubelet() {
		differing = []string{
			"FeatureGates", "VolumePluginDir", // the bed gives the kubelet flags for these
			// These defaults were added or changed after the bed's release.
			"CrashLoopBackOff", "ImagePullCredentialsVerificationPolicy", "MemoryReservationPolicy", "MemoryThrottlingFactor", "MemorySwap",
		}
	}
	check.Equal(t, "/configz", got, loaded.KubeletConfiguration, cmpopts.EquateEmpty(),
		cmpopts.IgnoreFields(kubeletconfig.KubeletConfiguration{}, append(differing, "TypeMeta")...))
}

func TestBadConfigurationStopsTheAgent(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet names neither the file nor the near match")
	dropIns := t.TempDir()
	dropIn := filepath.Join(dropIns, "10.conf")
	writeFile(t, dropIn, header+"maxpods: 5\nport: many\noomScoreAdj: 5000\n")
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{Stopped: true, Flags: []string{"--config-dir=" + dropIns}})
	output := node.FailToStartAgent(t)
	for _, want := range []string{dropIn + ": port: ", dropIn + ": oomScoreAdj: ", "maxPods"} {
		if !strings.Contains(output, want) {
			t.Errorf("the output lacks %q:\n%s", want, output)
		}
	}
}
