package config

import (
	"maps"
	"slices"
	"strings"

	"k8s.io/kubelet/config/v1beta1"
)

// Vendor has what a distribution's kubelet takes beyond the stock one's settings. The
// zero value adds nothing. For flags of its own, a program adds to the flag set.
type Vendor struct {
	// Gates are its feature gates, with their defaults. [Config.Enabled] reads them.
	Gates map[Gate]bool
	// NodeLabels are keys that --node-labels may have although Kubernetes reserves them.
	// One that ends in a slash stands for all with that prefix. The API server must allow
	// them too, which the stock NodeRestriction plugin does not.
	NodeLabels []string
	// Edit has the last word on the settings, after the files and flags, and before
	// validation. It can give a flag of the vendor's its effect. What it unsets stays
	// unset, so it must leave no pointer nil that it found set.
	Edit func(*v1beta1.KubeletConfiguration)
}

func (v Vendor) allowsLabel(key string) bool {
	prefix, _, _ := strings.Cut(key, "/")
	return slices.Contains(v.NodeLabels, key) || slices.Contains(v.NodeLabels, prefix+"/")
}

// applyVendor comes before all that looks at the settings.
func (c *Config) applyVendor(vendor Vendor) {
	c.vendorGates = maps.Clone(vendor.Gates)
	if vendor.Edit != nil {
		vendor.Edit(&c.KubeletConfiguration)
	}
}
