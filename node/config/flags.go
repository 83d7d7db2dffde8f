package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/preflight"
)

const defaultRootDir = "/var/lib/kubelet"

// Flags are the kubelet's command-line flags. Make them with [AddFlags].
type Flags struct {
	// Vendor adds a distribution's feature gates and labels. Set it before Load.
	Vendor Vendor

	set *pflag.FlagSet

	configFile, configDir string
	node                  Node
	nodeIP, cloud         string
	lockFile              string
	version               versionFlag

	exitOnLockContention, allocatableIgnoresEviction bool

	// overrides receives the flags that stand for a field.
	overrides v1beta1.KubeletConfiguration
}

// Kubelet flags that are accepted so that an existing command line works, and
// named in the warning about settings that nothing acts on.
var (
	inertSwitches = []string{
		"enable-load-reader", "log-cadvisor-usage", "storage-driver-secure",
	}
	inertFlags = []string{
		"application-metrics-count-limit", "boot-id-file", "container-hints", "containerd", "containerd-namespace",
		"event-storage-age-limit", "event-storage-event-limit",
		"global-housekeeping-interval", "housekeeping-interval", "log-flush-frequency",
		"log-json-info-buffer-size", "log-text-info-buffer-size", "machine-id-file",
		"maximum-dead-containers", "maximum-dead-containers-per-container", "minimum-container-ttl-duration",
		"storage-driver-buffer-duration", "storage-driver-db",
		"storage-driver-host", "storage-driver-password", "storage-driver-table", "storage-driver-user",
	}
)

const deadContainersNote = "Each container keeps its last two instances, and their logs."

// inertEffects has those flags of which more is to be said than that they have no effect.
var inertEffects = map[string]effect{
	"boot-id-file":                          {preflight.BehavesDifferently, "The Node's bootID is the kernel's."},
	"machine-id-file":                       {preflight.BehavesDifferently, "The Node's machineID is read from the usual files."},
	"maximum-dead-containers":               {preflight.NoEffect, deadContainersNote},
	"maximum-dead-containers-per-container": {preflight.NoEffect, deadContainersNote},
	"minimum-container-ttl-duration":        {preflight.NoEffect, deadContainersNote},
}

// AddFlags defines every flag of the kubelet on set. Those that have no effect
// are hidden from its usage text. As with the kubelet, an underscore in the name of any
// flag of the set stands for a dash. Parse set, then call [Flags.Load].
func AddFlags(set *pflag.FlagSet) *Flags {
	f := &Flags{set: set}
	normalize := set.GetNormalizeFunc()
	set.SetNormalizeFunc(func(set *pflag.FlagSet, name string) pflag.NormalizedName {
		return normalize(set, strings.ReplaceAll(name, "_", "-"))
	})
	set.StringVar(&f.configFile, "config", "", "KubeletConfiguration `file`")
	set.StringVar(&f.configDir, "config-dir", "", "`directory` of *.conf drop-ins, laid over --config in lexical order")
	set.StringVar(&f.node.Kubeconfig, "kubeconfig", "", "`file` that says how to reach the API server; without it the node runs only static pods")
	set.StringVar(&f.node.BootstrapKubeconfig, "bootstrap-kubeconfig", "", "kubeconfig `file` with which to request a client certificate if --kubeconfig has no valid one")
	set.StringVar(&f.node.RootDir, "root-dir", defaultRootDir, "`directory` for volumes and state")
	set.StringVar(&f.node.CertDir, "cert-dir", "/var/lib/kubelet/pki", "`directory` for certificates")
	set.StringVar(&f.node.Name, "hostname-override", "", "the node's `name`, if not the host's")
	set.StringVar(&f.nodeIP, "node-ip", "", "the node's `address`, or an IPv4 and an IPv6 one with a comma between")
	set.Var(labelsValue(&f.node.Labels), "node-labels", "labels to give the node, as `key=value,...`")
	set.StringVar(&f.cloud, "cloud-provider", "", "`external` if a cloud controller manager initializes the node")
	set.StringVar(&f.node.SandboxImage, "pod-infra-container-image", "", "sandbox `image` to pull ahead with the node's credentials")
	set.StringVar(&f.node.ImageCredentialProviderConfig, "image-credential-provider-config", "", "CredentialProviderConfig `file`, or a directory of them")
	set.StringVar(&f.node.ImageCredentialProviderBinDir, "image-credential-provider-bin-dir", "", "`directory` of credential provider plugins")
	set.StringVar(&f.node.RuntimeCgroups, "runtime-cgroups", "", "the container runtime's `cgroup`, for its usage in /stats/summary; by default, the one that its process is in")
	set.StringVar(&f.node.MounterPath, "experimental-mounter-path", "", "`program` to run in place of mount for nfs volumes")
	set.StringVar(&f.lockFile, "lock-file", "", "`file` to lock before starting")
	set.BoolVar(&f.exitOnLockContention, "exit-on-lock-contention", false, "stop when another process opens --lock-file")
	set.BoolVar(&f.allocatableIgnoresEviction, "experimental-allocatable-ignore-eviction", false, "don't lower allocatable by evictionHard")
	set.Var(&f.version, "version", "print the version and exit, in full with =raw; with =vX.Y.Z-vendor, run and claim that version")
	set.Lookup("version").NoOptDefVal = "true"

	for _, field := range fields {
		if field.flag != "" {
			addFieldFlag(set, field, &f.overrides)
		}
	}
	for _, name := range inertSwitches {
		set.Bool(name, false, "")
		set.Lookup(name).Hidden = true
	}
	for _, name := range inertFlags {
		set.String(name, "", "")
		set.Lookup(name).Hidden = true
	}
	return f
}

func addFieldFlag(set *pflag.FlagSet, field field, overrides *v1beta1.KubeletConfiguration) {
	v := &value{target: field.in(overrides), separator: field.separator()}
	shorthand := ""
	if len(field.flag) == 1 {
		shorthand = field.flag
	}
	flag := set.VarPF(v, field.flag, shorthand, "sets "+field.path)
	flag.Hidden = field.class != supported
	if v.Type() == "bool" {
		flag.NoOptDefVal = "true"
	}
}

// Parse parses the flag set, which should have [pflag.ContinueOnError]. The error for an
// unknown flag proposes the near match.
func (f *Flags) Parse(args []string) error {
	err := f.set.Parse(args)
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	var known []string
	f.set.VisitAll(func(flag *pflag.Flag) { known = append(known, "--"+flag.Name) })
	return fmt.Errorf("%w%s", err, suggestion("--"+unknown.GetSpecifiedName(), known))
}

// Load reads the files that the flags name and returns the configuration. Each
// warning is one line for the user; there may be some even if Load fails. The
// error has a line for every mistake, naming the file or flag and the field.
// As with the kubelet, an argument that is not a flag is a mistake.
func (f *Flags) Load() (cfg *Config, warnings []string, err error) {
	cfg, r := f.load()
	return r.result(cfg)
}

// Check is [Flags.Load] with the mistakes and warnings as findings. The configuration
// is nil if there is a mistake.
func (f *Flags) Check() (*Config, preflight.Report) {
	cfg, r := f.load()
	if len(r.errs) > 0 {
		return nil, r.findings()
	}
	return cfg, r.findings()
}

func (f *Flags) load() (*Config, *report) {
	r := &report{origins: make(map[string]string)}
	// In "--anonymous-auth false" the switch is on, and "false" is left over.
	for _, arg := range f.set.Args() {
		r.errs = append(r.errs, fmt.Errorf("unexpected argument %q; a switch takes its value as in --name=false", arg))
	}
	cfg := &Config{KubeletConfiguration: *loadFiles(f.configFile, f.configDir, r)}
	f.override(&cfg.KubeletConfiguration, r)
	cfg.applyVendor(f.Vendor)

	if f.configFile == "" {
		checkSaferDefaults(&cfg.KubeletConfiguration, r)
	}
	checkSupport(&cfg.KubeletConfiguration, r)
	checkGates(cfg, r)
	for _, name := range slices.Concat(inertSwitches, inertFlags) {
		if f.set.Changed(name) {
			r.notActedOn("--"+name, cmp.Or(inertEffects[name], effect{outcome: preflight.NoEffect}))
		}
	}

	if cfg.Enabled(flagz) {
		cfg.Flags = f.shown(cfg.KubeletConfiguration)
	}
	cfg.KubeletVersion = f.version.claimed
	cfg.LockFile = f.lockFile
	cfg.ExitOnLockContention = f.exitOnLockContention
	cfg.allocatableIgnoresEviction = f.allocatableIgnoresEviction
	if f.exitOnLockContention && f.lockFile == "" {
		r.errorf("--exit-on-lock-contention", "needs --lock-file")
	}
	node := f.node
	node.Vendor = f.Vendor
	node.IPs = parseNodeIPs(f.nodeIP, r)
	node.ExternalCloudProvider = f.cloud == "external"
	if f.cloud != "" && !node.ExternalCloudProvider {
		r.errorf("--cloud-provider", `must be "external" or empty, not %q`, f.cloud)
	}
	cfg.finish(node, r)
	return cfg, r
}

// override lays the flags that were given over k. A flag replaces its field
// whole and is not defaulted again; only feature gates merge.
func (f *Flags) override(k *v1beta1.KubeletConfiguration, r *report) {
	given := f.overrides.DeepCopy()
	for _, field := range fields {
		switch {
		case field.flag == "" || !f.set.Changed(field.flag):
		case field.path == "featureGates" && k.FeatureGates != nil:
			maps.Copy(k.FeatureGates, given.FeatureGates)
			for gate := range given.FeatureGates {
				r.origins["featureGates."+gate] = "--" + field.flag
			}
		default:
			field.in(k).Set(field.in(given))
			r.setBy(field.path, "--"+field.flag)
		}
	}
}
