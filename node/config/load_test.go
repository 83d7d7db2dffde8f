package config

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/kubelet/config/v1beta1"
)

const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"

// files maps paths to content. "main" is the main file, and "d" the drop-in directory.
type files map[string]string

// load runs Load in a directory that holds the files.
func load(t *testing.T, tree files, args ...string) (*Config, []string, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	args = append([]string{"--hostname-override=node"}, args...)
	for path, content := range tree {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if path == "main" {
			args = append(args, "--config=main")
		} else if strings.HasPrefix(path, "d/") {
			args = append(args, "--config-dir=d")
		}
	}
	return loadArgs(args...)
}

func loadArgs(args ...string) (*Config, []string, error) {
	set := pflag.NewFlagSet("agent", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	flags := AddFlags(set)
	if err := flags.Parse(args); err != nil {
		return nil, nil, err
	}
	return flags.Load()
}

func mustLoad(t *testing.T, tree files, args ...string) *Config {
	t.Helper()
	cfg, _, err := load(t, tree, args...)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmp.Comparer(func(a, b netip.Addr) bool { return a == b })); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestKubeadmZerosMeanDefaults(t *testing.T) {
	cfg, warnings, err := loadArgs("--config=testdata/kubeadm.yaml", "--hostname-override=node")
	if err != nil || len(warnings) > 0 {
		t.Fatalf("error %v, warnings %q", err, warnings)
	}
	want := mustLoad(t, nil).KubeletConfiguration
	want.Authentication.X509.ClientCAFile = "/etc/kubernetes/pki/ca.crt"
	want.CgroupDriver, want.RotateCertificates, want.StaticPodPath = "systemd", true, "/etc/kubernetes/manifests"
	want.ClusterDNS, want.ClusterDomain = []string{"10.96.0.10"}, "cluster.local"
	equal(t, "configuration", cfg.KubeletConfiguration, want)
}

func TestSecureWithoutAFile(t *testing.T) {
	cfg := mustLoad(t, nil)
	equal(t, "anonymous", *cfg.Authentication.Anonymous.Enabled, false)
	equal(t, "token review", *cfg.Authentication.Webhook.Enabled, true)
	equal(t, "authorization", cfg.Authorization.Mode, v1beta1.KubeletAuthorizationModeWebhook)
	equal(t, "read-only port", cfg.ReadOnlyPort, 0)
	equal(t, "healthz", cfg.HealthzBindAddress, "127.0.0.1")
}

// kubernetes#121193: a drop-in reset the fields that it didn't name.
func TestDropInChangesOnlyWhatItNames(t *testing.T) {
	const main = header + `
maxPods: 50
failSwapOn: false
healthzPort: 0
resolvConf: ""
enforceNodeAllocatable: []
evictionHard: {}
clusterDNS: [10.0.0.1, 10.0.0.2]
podsPerCore: 4
rotateCertificates: true
kubeReserved: {cpu: 100m, memory: 1Gi}
authentication: {webhook: {enabled: false, cacheTTL: 7s}}
registerWithTaints: [{key: a, value: b, effect: NoSchedule}]
podPidsLimit: 9007199254740993
`
	type k = v1beta1.KubeletConfiguration
	for dropIn, change := range map[string]func(*k){
		"":                              func(*k) {},
		"clusterDomain: x":              func(k *k) { k.ClusterDomain = "x" },
		"podsPerCore: 0":                func(k *k) { k.PodsPerCore = 0 },
		"rotateCertificates: false":     func(k *k) { k.RotateCertificates = false },
		"cpuCFSQuota: false":            func(k *k) { k.CPUCFSQuota = new(false) },
		"eventRecordQPS: 0":             func(k *k) { k.EventRecordQPS = new(int32(0)) },
		"maxPods: 0":                    func(k *k) { k.MaxPods = 110 },
		"failSwapOn: null":              func(k *k) { k.FailSwapOn = new(true) },
		"clusterDNS: [10.0.0.3]":        func(k *k) { k.ClusterDNS = []string{"10.0.0.3"} },
		"kubeReserved: {cpu: 1m}":       func(k *k) { k.KubeReserved["cpu"] = "1m" },
		"kubeReserved: {cpu: null}":     func(k *k) { delete(k.KubeReserved, "cpu") },
		"nodeStatusUpdateFrequency: 1s": func(k *k) { k.NodeStatusUpdateFrequency.Duration = time.Second },
		"authentication: {webhook: {cacheTTL: 9s}}":         func(k *k) { k.Authentication.Webhook.CacheTTL.Duration = 9 * time.Second },
		"registerWithTaints: [{key: c, effect: NoExecute}]": func(k *k) { k.RegisterWithTaints = []v1.Taint{{Key: "c", Effect: "NoExecute"}} },
	} {
		t.Run(dropIn, func(t *testing.T) {
			want := mustLoad(t, files{"main": main}).KubeletConfiguration
			equal(t, "empty list", want.EnforceNodeAllocatable, []string{})
			equal(t, "empty map", want.EvictionHard, map[string]string{})
			equal(t, "large integer", *want.PodPidsLimit, 9007199254740993)
			change(&want)
			equal(t, "configuration", mustLoad(t, files{"main": main, "d/a.conf": header + dropIn}).KubeletConfiguration, want)
		})
	}
}

func TestPrecedence(t *testing.T) {
	cfg := mustLoad(t, files{
		"main":           header + "maxPods: 1\npodsPerCore: 1\nport: 1\nfeatureGates: {WatchList: true, MemoryQoS: true}\nkubeReserved: {cpu: 1m}",
		"d/10-a.conf":    header + "maxPods: 2\npodsPerCore: 2\nclusterDomain: a",
		"d/9-b.conf":     header + "maxPods: 3\npodsPerCore: 3\nclusterDomain: b",
		"d/9-c/x.conf":   header + "clusterDomain: c",
		"d/99.conf~":     "junk",
		"d/.99.conf.swp": "junk",
	}, "--max-pods=4", "--feature-gates=MemoryQoS=false", "--feature-gates=EventedPLEG=true", "--kube-reserved=memory=1Mi", "--enforce-node-allocatable=")
	equal(t, "main file", cfg.Port, 1)
	equal(t, "lexically last drop-in", cfg.PodsPerCore, 3)
	equal(t, "nested drop-in", cfg.ClusterDomain, "c")
	equal(t, "flag", cfg.MaxPods, 4)
	equal(t, "gates", cfg.FeatureGates, map[string]bool{"WatchList": true, "MemoryQoS": false, "EventedPLEG": true})
	equal(t, "map from a flag", cfg.KubeReserved, map[string]string{"memory": "1Mi"})
	equal(t, "list emptied by a flag", len(cfg.EnforceNodeAllocatable), 0)
}

func TestDependentDefaults(t *testing.T) {
	const one = header + "evictionHard: {memory.available: 1Gi}\n"
	equal(t, "thresholds after one in the main file", len(mustLoad(t, files{"main": one}).EvictionHard), 1)
	equal(t, "thresholds after one in a drop-in", len(mustLoad(t, files{"main": header, "d/a.conf": one}).EvictionHard), 5)
	equal(t, "the same with no main file", len(mustLoad(t, files{"d/a.conf": one}).EvictionHard), 1)
	equal(t, "thresholds that nothing sets", len(mustLoad(t, files{"d/a.conf": header}).EvictionHard), 5)
	equal(t, "thresholds that a drop-in would merge", len(mustLoad(t, files{"d/a.conf": one + "mergeDefaultEvictionSettings: true"}).EvictionHard), 1)
	merged := mustLoad(t, files{"main": one + "mergeDefaultEvictionSettings: true"}).EvictionHard
	equal(t, "merged thresholds", merged["memory.available"]+" "+merged["nodefs.available"], "1Gi 10%")

	cfg := mustLoad(t, files{"main": header + "nodeStatusUpdateFrequency: 4s\nmaxParallelImagePulls: 3"})
	equal(t, "report frequency", cfg.NodeStatusReportFrequency.Duration, 4*time.Second)
	equal(t, "parallel pulls", cfg.ParallelImagePulls, 3)
	equal(t, "parallel pulls by default", mustLoad(t, nil).ParallelImagePulls, 1)
	equal(t, "parallel pulls, unserialized", mustLoad(t, nil, "--serialize-image-pulls=false").ParallelImagePulls, 0)
}

func TestRelativePathsStartFromTheMainFile(t *testing.T) {
	cfg := mustLoad(t, files{"etc/kubelet.yaml": header + "staticPodPath: manifests"}, "--config=etc/kubelet.yaml", "--root-dir=root")
	dir, _ := os.Getwd()
	equal(t, "staticPodPath", cfg.StaticPodPath, dir+"/etc/manifests")
	equal(t, "root", cfg.RootDir, dir+"/root")
}

func TestDropInDirectoryMayBeALink(t *testing.T) {
	mustLoad(t, files{"real/a.conf": header + "maxPods: 7"})
	if err := os.Symlink("real", "link"); err != nil {
		t.Fatal(err)
	}
	cfg, _, err := loadArgs("--config-dir=link", "--hostname-override=node")
	if err != nil || cfg.MaxPods != 7 {
		t.Errorf("got %+v, %v", cfg, err)
	}
}

func TestFileAsPeopleSaveIt(t *testing.T) {
	const plain = header + "maxPods: 7\n"
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(plain)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, content := range map[string]string{
		"CRLF":       strings.ReplaceAll(plain, "\n", "\r\n"),
		"BOM":        "\ufeff" + plain,
		"UTF-16":     string(wide),
		"separators": "# note\n---\n" + plain + "---\n",
		"JSON":       "{\n\t\"apiVersion\": \"kubelet.config.k8s.io/v1beta1\",\n\t\"kind\": \"KubeletConfiguration\",\n\t\"maxPods\": 7\n}",
	} {
		cfg, warnings, err := load(t, files{"main": content})
		if err != nil || len(warnings) > 0 || cfg.MaxPods != 7 {
			t.Errorf("%s: error %v, warnings %q", name, err, warnings)
		}
	}
}

func TestParsedValues(t *testing.T) {
	cfg := mustLoad(t, nil,
		"--hostname-override= Node-A ", "--node-ip=fd00::1, 10.0.0.1", "--node-labels=a=1,node.kubernetes.io/pool=", "--node-labels=b=2,bare",
		"--register-with-taints=a=overruled:NoSchedule",
		"--register-with-taints=a=b:NoSchedule,c:NoExecute", "--cloud-provider=external", "-v", "4", "--register-node=false", "--seccomp-default",
		"--address=::", "--healthz-port=0", "--cluster-dns=10.0.0.10", "--pod-cidr=10.1.0.0/24,fd01::/64", "--container-log-max-size=1Ki",
		"--runtime-request-timeout=15m", "--local-storage-capacity-isolation=false")
	equal(t, "name", cfg.NodeName, "node-a")
	equal(t, "IPs", cfg.NodeIPs, []netip.Addr{netip.MustParseAddr("fd00::1"), netip.MustParseAddr("10.0.0.1")})
	equal(t, "labels", cfg.NodeLabels, map[string]string{"a": "1", "b": "2", "bare": "", "node.kubernetes.io/pool": ""})
	equal(t, "taints", cfg.RegisterWithTaints, []v1.Taint{{Key: "a", Value: "b", Effect: "NoSchedule"}, {Key: "c", Effect: "NoExecute"}})
	equal(t, "switches", []bool{cfg.ExternalCloudProvider, *cfg.RegisterNode, *cfg.SeccompDefault}, []bool{true, false, true})
	equal(t, "verbosity", cfg.Logging.Verbosity, 4)
	equal(t, "address", cfg.Address, "::")
	equal(t, "healthz port", *cfg.HealthzPort, 0)
	equal(t, "DNS", cfg.ClusterDNSAddrs, []netip.Addr{netip.MustParseAddr("10.0.0.10")})
	equal(t, "CIDRs", fmt.Sprint(cfg.PodCIDRs), "[10.1.0.0/24 fd01::/64]")
	equal(t, "log size", cfg.ContainerLogMaxBytes, 1024)
	equal(t, "timeout", cfg.RuntimeRequestTimeout.Duration, 15*time.Minute)
	equal(t, "storage", cfg.EphemeralStorageDir, "")
}

func TestReserved(t *testing.T) {
	capacity := v1.ResourceList{"cpu": resource.MustParse("8"), "memory": resource.MustParse("16Gi"), "ephemeral-storage": resource.MustParse("1000")}
	for _, test := range []struct {
		args                 []string
		cpu, memory, storage string
	}{
		{nil, "0", "100Mi", "100"},
		{[]string{"--system-reserved=cpu=1,memory=1Gi", "--kube-reserved=cpu=500m,memory=1Gi,ephemeral-storage=5"}, "1500m", "2148Mi", "105"},
		{[]string{"--eviction-hard=memory.available<25%,nodefs.available<100%"}, "0", "4Gi", "0"},
		{[]string{"--eviction-hard=", "--kube-reserved=cpu=1", "--reserved-cpus=0-2"}, "3", "0", "0"},
	} {
		got := mustLoad(t, nil, test.args...).Reserved(capacity)
		equal(t, strings.Join(test.args, " "), []string{got.Cpu().String(), got.Memory().String(), got.StorageEphemeral().String()},
			[]string{test.cpu, test.memory, test.storage})
	}
}

func TestRestartBackOff(t *testing.T) {
	const reduce = "featureGates: {ReduceDefaultCrashLoopBackOffDecay: true}\n"
	for main, want := range map[string][2]time.Duration{
		"":     {10 * time.Second, 5 * time.Minute},
		reduce: {time.Second, time.Minute},
		"crashLoopBackOff: {maxContainerRestartPeriod: 4s}":          {4 * time.Second, 4 * time.Second},
		reduce + "crashLoopBackOff: {maxContainerRestartPeriod: 2m}": {time.Second, 2 * time.Minute},
	} {
		cfg := mustLoad(t, files{"main": header + main})
		equal(t, main, [2]time.Duration{cfg.InitialRestartBackOff, cfg.MaxRestartBackOff}, want)
	}
}

func TestVersionFlag(t *testing.T) {
	for args, want := range map[string]string{
		"--version":                             "true false ",
		"--version=raw":                         "true true ",
		"--version=false":                       "false false ",
		"-v=2":                                  "false false ",
		"--version=v1.34.3-gke.1":               "false false v1.34.3-gke.1",
		"--version=v1.34.3-gke.1 --version=raw": "true true v1.34.3-gke.1",
	} {
		flags := AddFlags(pflag.NewFlagSet("agent", pflag.ContinueOnError))
		if err := flags.Parse(strings.Fields(args)); err != nil {
			t.Fatal(err)
		}
		equal(t, args, fmt.Sprintf("%t %t %s", flags.VersionRequested(), flags.RawVersionRequested(), flags.KubeletVersion()), want)
	}
}

func TestUnderscoresStandForDashes(t *testing.T) {
	cfg := mustLoad(t, nil, "--max_pods=7", "--cluster_domain=a_b")
	equal(t, "settings", fmt.Sprint(cfg.MaxPods, cfg.ClusterDomain), "7a_b")
}

func TestReservedMemoryFlag(t *testing.T) {
	cfg := mustLoad(t, nil, "--reserved-memory=0:memory=1Gi,hugepages-2Mi=4Mi;1:memory=2Gi", "--reserved-memory", "3:memory=1M")
	var got []string
	for _, r := range cfg.ReservedMemory {
		got = append(got, fmt.Sprint(r.NumaNode, " ", r.Limits.Memory(), " ", len(r.Limits)))
	}
	equal(t, "reservations", got, []string{"0 1Gi 2", "1 2Gi 1", "3 1M 1"})
}
