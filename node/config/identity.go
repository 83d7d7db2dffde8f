package config

import (
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/nodekit/nodekit/internal/nodelabel"
)

// parseIdentity fills in what the node says about itself when it registers.
func (c *Config) parseIdentity(node Node, r *report) {
	c.NodeName = parseNodeName(node.Name, r)
	c.NodeIPs = slices.Clone(node.IPs)
	c.NodeLabels = maps.Clone(node.Labels)
	c.ExternalCloudProvider = node.ExternalCloudProvider
	validateNodeIPs(c.NodeIPs, r)
	validateLabels(c.NodeLabels, node.Vendor, r)
	validateTaints(c.RegisterWithTaints, r)
}

func parseNodeName(name string, r *report) string {
	if name == "" {
		var err error
		if name, err = os.Hostname(); err != nil {
			r.errorf("--hostname-override", "is needed, because the host's name is unknown: %w", err)
			return ""
		}
	}
	name = strings.ToLower(strings.TrimSpace(name))
	if faults := validation.IsDNS1123Subdomain(name); len(faults) > 0 {
		r.errorf("--hostname-override", "%q is not a valid node name: %s", name, faults[0])
	}
	return name
}

func parseNodeIPs(text string, r *report) []netip.Addr {
	if text == "" {
		return nil
	}
	var ips []netip.Addr
	for item := range strings.SplitSeq(text, ",") {
		ip, err := netip.ParseAddr(strings.TrimSpace(item))
		if err != nil || ip.Zone() != "" {
			r.errorf("--node-ip", "%q is not an IP address", item)
			return nil
		}
		ips = append(ips, ip.Unmap())
	}
	return ips
}

func validateNodeIPs(ips []netip.Addr, r *report) {
	var texts []string
	for _, ip := range ips {
		texts = append(texts, ip.String())
	}
	isPair := len(ips) == 2 && ips[0].Is4() != ips[1].Is4() && !slices.ContainsFunc(ips, netip.Addr.IsUnspecified)
	tooMany := len(ips) > 1 && !isPair
	if tooMany || slices.Contains(ips, netip.Addr{}) {
		r.errorf("--node-ip", "%q must be one address, or a specific IPv4 and a specific IPv6 address", strings.Join(texts, ","))
	}
}

func validateLabels(labels map[string]string, vendor Vendor, r *report) {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		check := nodelabel.Check
		if vendor.allowsLabel(key) {
			check = nodelabel.CheckSyntax
		}
		if err := check(key, labels[key]); err != nil {
			r.errorf("--node-labels", "%v", err)
		}
	}
}

func validateTaints(taints []v1.Taint, r *report) {
	seen := make(map[v1.Taint]bool)
	for i, taint := range taints {
		path := indexed("registerWithTaints", i)
		if faults := nodelabel.SyntaxFaults(taint.Key, taint.Value); len(faults) > 0 {
			r.errorf(path, "%q: %s", taint.Key+"="+taint.Value, faults[0])
		}
		oneOf(r, path+".effect", taint.Effect, v1.TaintEffectNoSchedule, v1.TaintEffectPreferNoSchedule, v1.TaintEffectNoExecute)
		if taint.TimeAdded != nil {
			r.errorf(path+".timeAdded", "must not be set")
		}
		identity := v1.Taint{Key: taint.Key, Effect: taint.Effect}
		if seen[identity] {
			r.errorf(path, "repeats the key and effect of an earlier taint")
		}
		seen[identity] = true
	}
}
