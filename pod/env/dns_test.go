package env

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func describe(config nodekit.DNSConfig, warnings ...Warning) string {
	text := fmt.Sprint(config.Servers, config.Searches, config.Options)
	for _, warning := range warnings {
		text += " " + warning.Reason
	}
	return text
}

func TestDNSPolicies(t *testing.T) {
	node := &nodekit.DNSConfig{Servers: []string{"192.0.2.1"}, Searches: []string{"lan"}, Options: []string{"rotate"}}
	full := DNS{ClusterServers: addresses("10.96.0.10"), ClusterDomain: "k8s", Node: node}
	const cluster, inherited = "[10.96.0.10] [shop.svc.k8s svc.k8s k8s lan] [ndots:5]", "[192.0.2.1] [lan] [rotate]"
	own := &v1.PodDNSConfig{
		Nameservers: []string{"10.96.0.10", "192.0.2.2"}, Searches: []string{"lan", "own"},
		Options: []v1.PodDNSConfigOption{{Name: "edns0"}, {Name: "ndots", Value: new("1")}},
	}
	for name, c := range map[string]struct {
		dns  DNS
		spec v1.PodSpec
		want string
	}{
		"unset":               {full, v1.PodSpec{}, cluster},
		"Default":             {full, v1.PodSpec{DNSPolicy: v1.DNSDefault}, inherited},
		"host network":        {full, v1.PodSpec{DNSPolicy: v1.DNSClusterFirst, HostNetwork: true}, inherited},
		"WithHostNet":         {full, v1.PodSpec{DNSPolicy: v1.DNSClusterFirstWithHostNet, HostNetwork: true}, cluster},
		"None":                {full, v1.PodSpec{DNSPolicy: v1.DNSNone, DNSConfig: own}, "[10.96.0.10 192.0.2.2] [lan own] [edns0 ndots:1]"},
		"merged":              {full, v1.PodSpec{DNSConfig: own}, "[10.96.0.10 192.0.2.2] [shop.svc.k8s svc.k8s k8s lan own] [ndots:1 edns0]"},
		"no cluster DNS":      {DNS{Node: node}, v1.PodSpec{}, inherited + " MissingClusterDNS"},
		"no cluster domain":   {DNS{ClusterServers: full.ClusterServers}, v1.PodSpec{}, "[10.96.0.10] [] [ndots:5]"},
		"no file on the node": {DNS{}, v1.PodSpec{DNSPolicy: v1.DNSDefault}, "[127.0.0.1] [.] []"},
	} {
		pod := newPod()
		pod.Spec = c.spec
		config, warnings, err := c.dns.ForPod(pod)
		check.Must(t, err)
		check.Equal(t, name, describe(config, warnings...), c.want)
	}
	check.Equal(t, "the node's configuration afterwards", describe(*node), inherited)
}

func TestDNSLimits(t *testing.T) {
	numbered := func(count, length int) (all []string) {
		for i := range count {
			all = append(all, fmt.Sprintf("%0*d", length, i))
		}
		return all
	}
	for name, c := range map[string]struct {
		node                        nodekit.DNSConfig
		servers, searches, warnings int
	}{
		"at the limits":   {nodekit.DNSConfig{Servers: numbered(3, 1), Searches: numbered(32, 63)}, 3, 32, 0},
		"too many":        {nodekit.DNSConfig{Servers: numbered(4, 1), Searches: numbered(33, 2)}, 3, 32, 2},
		"a long line":     {nodekit.DNSConfig{Searches: numbered(9, 253)}, 0, 8, 1},
		"one long domain": {nodekit.DNSConfig{Searches: append(numbered(1, 254), "lan")}, 0, 1, 1},
	} {
		config, warnings, err := DNS{Node: &c.node}.ForPod(&v1.Pod{Spec: v1.PodSpec{DNSPolicy: v1.DNSDefault}})
		check.Must(t, err)
		check.Equal(t, name, []int{len(config.Servers), len(config.Searches), len(warnings)}, []int{c.servers, c.searches, c.warnings})
	}
}

const resolvConf = "nameserver 192.0.2.1 # first\n;nameserver 192.0.2.9\nsearch old\nsearch a. . b\n\n" +
	"options ndots:2 rotate\nsortlist 10.0.0.0\nnameserver\noptions ndots:3\nnameserver fe80::1%eth0\n"

func TestParseResolvConf(t *testing.T) {
	for name, content := range map[string]string{
		"clean":           resolvConf,
		"CRLF":            strings.ReplaceAll(resolvConf, "\n", "\r\n"),
		"byte-order mark": "\uFEFF" + resolvConf,
		"tabs":            strings.ReplaceAll(resolvConf, " ", " \t"),
		"no last newline": strings.TrimSpace(resolvConf),
	} {
		check.Equal(t, name, describe(ParseResolvConf([]byte(content))), "[192.0.2.1 fe80::1%eth0] [a b] [ndots:3 rotate]")
	}
}

func FuzzParseResolvConf(f *testing.F) {
	f.Add([]byte(resolvConf))
	f.Add([]byte("search .. \v\x85\noptions : :"))
	f.Fuzz(func(t *testing.T, content []byte) {
		config := ParseResolvConf(content)
		for _, word := range distinct(config.Servers, config.Searches, config.Options) {
			if len(strings.Fields(word)) != 1 {
				t.Errorf("%q is not one word", word)
			}
		}
	})
}
