package env

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
)

// What resolvers can be relied on to read.
const (
	maxServers     = 3
	maxSearches    = 32
	maxSearchChars = 2048
)

// DNS is the node's part in its pods' resolv.conf.
type DNS struct {
	// ClusterServers are the addresses of the cluster's DNS service.
	ClusterServers []netip.Addr
	// ClusterDomain is a name such as "cluster.local".
	ClusterDomain string
	// Node is the node's own configuration: see [ParseResolvConf]. Nil gives pods
	// with the Default policy what a resolver assumes when it has no file.
	Node *nodekit.DNSConfig
}

// Warning says that a pod gets other DNS settings than it asks for. The fields
// are those of the kubelet's event.
type Warning struct {
	Reason, Message string
}

// ForPod returns the pod's configuration under its dnsPolicy and dnsConfig, cut
// down to what resolvers can read.
func (d DNS) ForPod(pod *v1.Pod) (nodekit.DNSConfig, []Warning, error) {
	if err := checkDNS(pod); err != nil {
		return nodekit.DNSConfig{}, nil, err
	}
	var config nodekit.DNSConfig
	var warnings []Warning
	switch policy := cmp.Or(pod.Spec.DNSPolicy, v1.DNSClusterFirst); {
	case policy == v1.DNSNone:
	case policy == v1.DNSDefault, policy == v1.DNSClusterFirst && pod.Spec.HostNetwork:
		config = d.nodeConfig()
	case len(d.ClusterServers) == 0:
		config = d.nodeConfig()
		warnings = append(warnings, Warning{"MissingClusterDNS",
			fmt.Sprintf("This node has no clusterDNS address, so dnsPolicy %q falls back to %q.", policy, v1.DNSDefault)})
	default:
		config = d.clusterConfig(pod.Namespace)
	}

	own := ptr.Deref(pod.Spec.DNSConfig, v1.PodDNSConfig{})
	options := slices.Clone(config.Options)
	for _, option := range own.Options {
		if value := ptr.Deref(option.Value, ""); value != "" {
			option.Name += ":" + value
		}
		options = append(options, option.Name)
	}
	config = nodekit.DNSConfig{
		Servers:  distinct(config.Servers, own.Nameservers),
		Searches: distinct(config.Searches, own.Searches),
		Options:  lastOfEachOption(options),
	}
	return config, append(warnings, fitLimits(&config)...), nil
}

func (d DNS) nodeConfig() nodekit.DNSConfig {
	return ptr.Deref(d.Node, nodekit.DNSConfig{Servers: []string{"127.0.0.1"}, Searches: []string{"."}})
}

func (d DNS) clusterConfig(namespace string) nodekit.DNSConfig {
	config := nodekit.DNSConfig{Servers: addressStrings(d.ClusterServers), Options: []string{"ndots:5"}}
	if d.ClusterDomain != "" {
		config.Searches = []string{namespace + ".svc." + d.ClusterDomain, "svc." + d.ClusterDomain, d.ClusterDomain}
	}
	if d.Node != nil {
		config.Searches = append(config.Searches, d.Node.Searches...)
	}
	return config
}

// distinct joins lists into a new one without repeats.
func distinct(lists ...[]string) []string {
	seen := sets.New[string]()
	return slices.DeleteFunc(slices.Concat(lists...), func(item string) bool {
		repeat := seen.Has(item)
		seen.Insert(item)
		return repeat
	})
}

// lastOfEachOption keeps each option in its first place, with its last value.
func lastOfEachOption(options []string) []string {
	var merged []string
	places := map[string]int{}
	for _, option := range options {
		name, _, _ := strings.Cut(option, ":")
		if place, ok := places[name]; ok {
			merged[place] = option
		} else {
			places[name] = len(merged)
			merged = append(merged, option)
		}
	}
	return merged
}

func fitLimits(config *nodekit.DNSConfig) (warnings []Warning) {
	warn := func(format string, kept []string) {
		warnings = append(warnings, Warning{"DNSConfigForming", fmt.Sprintf(format, strings.Join(kept, " "))})
	}
	if len(config.Servers) > maxServers {
		config.Servers = config.Servers[:maxServers]
		warn("Nameserver limits were exceeded, so some were left out. The pod has: %s", config.Servers)
	}
	asked := len(config.Searches)
	searches := slices.DeleteFunc(config.Searches[:min(asked, maxSearches)], func(domain string) bool {
		return len(domain) > validation.DNS1123SubdomainMaxLength
	})
	for len(strings.Join(searches, " ")) > maxSearchChars {
		searches = searches[:len(searches)-1]
	}
	if config.Searches = searches; len(searches) < asked {
		warn("Search Line limits were exceeded, so some domains were left out. The pod has: %s", searches)
	}
	return warnings
}

func checkDNS(pod *v1.Pod) error {
	switch pod.Spec.DNSPolicy {
	case "", v1.DNSClusterFirst, v1.DNSClusterFirstWithHostNet, v1.DNSDefault, v1.DNSNone:
	default:
		return fmt.Errorf("spec.dnsPolicy %q is not supported", pod.Spec.DNSPolicy)
	}
	own := ptr.Deref(pod.Spec.DNSConfig, v1.PodDNSConfig{})
	// The API server accepts any text here. Spaces only separate options.
	for i, option := range own.Options {
		if text := option.Name + ptr.Deref(option.Value, ""); strings.ContainsFunc(text, unicode.IsControl) {
			return fmt.Errorf("spec.dnsConfig.options[%d]: %q has a control character", i, text)
		}
	}
	return cmp.Or(
		checkWords("metadata.namespace", pod.Namespace),
		checkWords("spec.dnsConfig.nameservers", own.Nameservers...),
		checkWords("spec.dnsConfig.searches", own.Searches...),
	)
}

// ParseResolvConf reads the servers, search domains and options of a
// resolv.conf. Like a resolver, it ignores the lines that it does not know.
func ParseResolvConf(content []byte) nodekit.DNSConfig {
	var config nodekit.DNSConfig
	for line := range strings.Lines(strings.TrimPrefix(string(content), "\uFEFF")) {
		words := strings.Fields(line)
		if comment := slices.IndexFunc(words, func(word string) bool { return word[0] == '#' || word[0] == ';' }); comment >= 0 {
			words = words[:comment]
		}
		if len(words) < 2 {
			continue
		}
		switch words[0] {
		case "nameserver":
			config.Servers = append(config.Servers, words[1])
		case "options":
			config.Options = append(config.Options, words[1:]...)
		case "search":
			config.Searches = nil // The last line counts.
			for _, domain := range words[1:] {
				if domain != "." {
					config.Searches = append(config.Searches, strings.TrimSuffix(domain, "."))
				}
			}
		}
	}
	config.Options = lastOfEachOption(config.Options)
	return config
}
