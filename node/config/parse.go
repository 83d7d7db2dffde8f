package config

import (
	"math"
	"net/netip"
	"strings"
	"time"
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
