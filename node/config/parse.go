package config

import (
	"math"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/nodekit/nodekit/node/preflight"
)

func (c *Config) parseAddresses(r *report) {
	parseIP := func(path, text string) netip.Addr {
		ip, err := netip.ParseAddr(text)
		if err != nil {
			r.errorf(path, "%q is not an IP address", text)
		}
		return ip
	}
	parseIP("address", c.Address)
	within(r, "port", c.Port, 1, math.MaxUint16)
	within(r, "readOnlyPort", c.ReadOnlyPort, 0, math.MaxUint16)
	within(r, "healthzPort", *c.HealthzPort, 0, math.MaxUint16)
	for i, text := range c.ClusterDNS {
		c.ClusterDNSAddrs = append(c.ClusterDNSAddrs, parseIP(indexed("clusterDNS", i), text))
	}
	if c.PodCIDR != "" {
		for text := range strings.SplitSeq(c.PodCIDR, ",") {
			cidr, err := netip.ParsePrefix(text)
			if err != nil {
				r.errorf("podCIDR", "%q is not a CIDR", text)
			}
			c.PodCIDRs = append(c.PodCIDRs, cidr)
		}
	}
}

func (c *Config) parseImagePulls(r *report) {
	if *c.SerializeImagePulls {
		c.ParallelImagePulls = 1
	}
	if limit := c.MaxParallelImagePulls; limit != nil {
		c.ParallelImagePulls = int(*limit)
		atLeast(r, "maxParallelImagePulls", *limit, 1)
		if *limit > 1 && *c.SerializeImagePulls {
			r.errorf("maxParallelImagePulls", "can be above 1 only if %s is false", r.describe("serializeImagePulls"))
		}
	}
}

func (c *Config) parseBackOff(r *report) {
	initial, limit := 10*time.Second, 5*time.Minute
	if c.Enabled(reduceBackOff) {
		initial, limit = time.Second, time.Minute
	}
	fill(&c.CrashLoopBackOff.MaxContainerRestartPeriod, duration(limit))
	c.MaxRestartBackOff = c.CrashLoopBackOff.MaxContainerRestartPeriod.Duration
	c.InitialRestartBackOff = min(initial, c.MaxRestartBackOff)
	within(r, "crashLoopBackOff.maxContainerRestartPeriod", c.MaxRestartBackOff, time.Second, 5*time.Minute)
}

func (c *Config) parsePaths(node Node, r *report) {
	absolute := func(flag, dir string) string {
		path, err := filepath.Abs(dir)
		if err != nil {
			r.errorf(flag, "%w", err)
		} else if dir == "" {
			r.errorf(flag, "must not be empty")
		}
		return path
	}
	c.RootDir = absolute("--root-dir", node.RootDir)
	c.CertDir = absolute("--cert-dir", node.CertDir)
	if *c.LocalStorageCapacityIsolation {
		c.EphemeralStorageDir = c.RootDir
	}
	c.RuntimeCgroups = node.RuntimeCgroups
	c.MounterPath = node.MounterPath
	c.SandboxImage = node.SandboxImage

	c.Kubeconfig = node.Kubeconfig
	c.BootstrapKubeconfig = node.BootstrapKubeconfig
	if c.BootstrapKubeconfig != "" && c.Kubeconfig == "" {
		r.errorf("--bootstrap-kubeconfig", "needs %s, the file to write", r.name("--kubeconfig"))
	}

	c.ImageCredentialProviderConfig = node.ImageCredentialProviderConfig
	c.ImageCredentialProviderBinDir = node.ImageCredentialProviderBinDir
	hasConfig, hasBinDir := c.ImageCredentialProviderConfig != "", c.ImageCredentialProviderBinDir != ""
	if hasBinDir && !hasConfig {
		c.ImageCredentialProviderBinDir = ""
		r.notActedOn(r.name("--image-credential-provider-bin-dir"), effect{outcome: preflight.NoEffect})
	}
	if hasConfig && !hasBinDir {
		r.errorf("--image-credential-provider-config", "needs %s", r.name("--image-credential-provider-bin-dir"))
	}
}
