package config

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/preflight"
)

func checkArgs(t *testing.T, vendor Vendor, args ...string) (*Config, preflight.Report) {
	t.Helper()
	flags := AddFlags(pflag.NewFlagSet("agent", pflag.ContinueOnError))
	flags.Vendor = vendor
	if err := flags.Parse(append(args, "--hostname-override=node")); err != nil {
		t.Fatal(err)
	}
	return flags.Check()
}

const withFile = "--config=testdata/kubeadm.yaml"

func TestFindingsAreSortedByWhatComesOfThem(t *testing.T) {
	for arg, want := range map[string]preflight.Outcome{
		"--max-pods=-1": preflight.WillNotStart,
		"--runonce":     preflight.BehavesDifferently,
		"--enable-controller-attach-detach=false": preflight.BehavesDifferently,
		"--machine-id-file=/id":                   preflight.BehavesDifferently,
		"--feature-gates=AllAlpha=true":           preflight.BehavesDifferently,
		"--feature-gates=AllBeta=false":           preflight.BehavesDifferently,
		"--feature-gates=ImageVolume=false":       preflight.BehavesDifferently,
		"--feature-gates=Unheard=true":            preflight.BehavesDifferently,
		"--feature-gates=EventedPLEG=false":       preflight.NoEffect,
		"--feature-gates=ClientsAllowCBOR=true":   preflight.NoEffect,
		"--volume-plugin-dir=/plugins":            preflight.NoEffect,
		"--containerd=/socket":                    preflight.NoEffect,
	} {
		cfg, found := checkArgs(t, Vendor{}, withFile, arg)
		if len(found) != 1 || found[0].Outcome != want {
			t.Errorf("%s: want one finding under %q, got:\n%s", arg, want, found)
			continue
		}
		equal(t, arg+" gives a configuration", cfg != nil, want != preflight.WillNotStart)
		if want == preflight.BehavesDifferently && found[0].Consequence == "" {
			t.Errorf("%s has no consequence", arg)
		}
	}
}

func TestDefaultsThatTheKubeletWeakensAreNamed(t *testing.T) {
	_, warnings, err := load(t, files{"d/a.conf": header + "authentication: {webhook: {enabled: true}}"}, "--read-only-port=0")
	if err != nil {
		t.Fatal(err)
	}
	var named []string
	for _, warning := range warnings {
		named = append(named, strings.Fields(warning)[0])
	}
	equal(t, "fields", named, []string{"authentication.anonymous.enabled", "authorization.mode", "evictionHard"})
}

func TestAdviceOnSaferDefaultsSettlesThem(t *testing.T) {
	var kubelets []string
	_, found := checkArgs(t, Vendor{})
	for _, finding := range found {
		_, advice, _ := strings.Cut(finding.Consequence, ", or --")
		flag, _, _ := strings.Cut(advice, " ")
		kubelets = append(kubelets, "--"+flag)
	}
	cfg, found := checkArgs(t, Vendor{}, kubelets...)
	if len(found) > 0 {
		t.Fatal(found)
	}
	got := []any{*cfg.Authentication.Anonymous.Enabled, *cfg.Authentication.Webhook.Enabled, cfg.Authorization.Mode, cfg.ReadOnlyPort, len(cfg.EvictionThresholds)}
	equal(t, "the settings", got, []any{true, false, v1beta1.KubeletAuthorizationModeAlwaysAllow, int32(10255), 0})
}

func TestNodeWithoutAServerNeedsNoSettingsForIt(t *testing.T) {
	if _, found := checkArgs(t, Vendor{}, "--enable-server=false", "--read-only-port=0", "--eviction-hard="); len(found) > 0 {
		t.Error(found)
	}
}

func TestVendor(t *testing.T) {
	vendor := Vendor{
		Gates:      map[Gate]bool{"Fast": false, "Safe": true},
		NodeLabels: []string{"node-role.kubernetes.io/", "kubernetes.io/role"},
		Edit:       func(k *v1beta1.KubeletConfiguration) { k.MaxPods *= 2 },
	}
	cfg, found := checkArgs(t, vendor, withFile, "--max-pods=4", "--feature-gates=Fast=true",
		"--node-labels=node-role.kubernetes.io/worker,kubernetes.io/role=agent")
	if len(found) > 0 {
		t.Fatal(found)
	}
	equal(t, "gates", []bool{cfg.Enabled("Fast"), cfg.Enabled("Safe")}, []bool{true, true})
	equal(t, "labels", len(cfg.NodeLabels), 2)
	equal(t, "the edited setting", cfg.MaxPods, 8)

	for _, arg := range []string{"--node-labels=kubernetes.io/other=a", "--node-labels=node-role.kubernetes.io/a b", "--max-pods=-1"} {
		if cfg, _ := checkArgs(t, vendor, withFile, arg); cfg != nil {
			t.Errorf("%s is accepted", arg)
		}
	}
}
