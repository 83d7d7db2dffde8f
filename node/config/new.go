package config

import (
	"cmp"
	"net/netip"
	"path/filepath"

	"k8s.io/kubelet/config/v1beta1"
)

// Node has the settings for which the kubelet has a flag, and KubeletConfiguration no
// field. The zero value works. See [Config] for their meanings.
type Node struct {
	// Name is the host's if empty.
	Name                  string
	IPs                   []netip.Addr
	Labels                map[string]string
	ExternalCloudProvider bool

	// RootDir is /var/lib/kubelet if empty, and CertDir is its pki.
	RootDir, CertDir                string
	Kubeconfig, BootstrapKubeconfig string

	SandboxImage                                                 string
	ImageCredentialProviderConfig, ImageCredentialProviderBinDir string
	RuntimeCgroups, MounterPath                                  string

	// Vendor adds a distribution's feature gates and labels.
	Vendor Vendor
}

// nodeFields names the field of Node that stands for each flag.
var nodeFields = map[string]string{
	"--hostname-override":                 "Node.Name",
	"--node-ip":                           "Node.IPs",
	"--node-labels":                       "Node.Labels",
	"--root-dir":                          "Node.RootDir",
	"--cert-dir":                          "Node.CertDir",
	"--kubeconfig":                        "Node.Kubeconfig",
	"--bootstrap-kubeconfig":              "Node.BootstrapKubeconfig",
	"--image-credential-provider-config":  "Node.ImageCredentialProviderConfig",
	"--image-credential-provider-bin-dir": "Node.ImageCredentialProviderBinDir",
}

// New is [Flags.Load] for a program that has its settings as values. Unset fields get
// the defaults of a configuration file. It keeps neither argument.
func New(kubelet *v1beta1.KubeletConfiguration, node Node) (cfg *Config, warnings []string, err error) {
	cfg = &Config{}
	if kubelet != nil {
		kubelet.DeepCopyInto(&cfg.KubeletConfiguration)
	}
	setDefaults(&cfg.KubeletConfiguration)
	mergeDefaultThresholds(&cfg.KubeletConfiguration)
	node.RootDir = cmp.Or(node.RootDir, defaultRootDir)
	node.CertDir = cmp.Or(node.CertDir, filepath.Join(node.RootDir, "pki"))

	r := &report{origins: map[string]string{}, flagNames: nodeFields}
	cfg.applyVendor(node.Vendor)
	checkSupport(&cfg.KubeletConfiguration, r)
	checkGates(cfg, r)
	if cfg.Enabled(flagz) {
		cfg.Flags = fieldFlags(cfg.KubeletConfiguration)
	}
	cfg.finish(node, r)
	return r.result(cfg)
}

// finish parses and validates a configuration whose fields are all in place.
func (c *Config) finish(node Node, r *report) {
	c.parseIdentity(node, r)
	c.parsePaths(node, r)
	c.parseResources(r)
	c.parseAddresses(r)
	c.parseBackOff(r)
	c.parseImagePulls(r)
	c.parseImageVerification(r)
	validate(&c.KubeletConfiguration, r)
}
