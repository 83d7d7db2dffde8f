package env

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
)

const (
	hostsHeader = `# Kubernetes-managed hosts file.
127.0.0.1	localhost
::1	localhost ip6-localhost ip6-loopback
fe00::0	ip6-localnet
fe00::0	ip6-mcastprefix
fe00::1	ip6-allnodes
fe00::2	ip6-allrouters
`
	hostNetworkHeader = "# Kubernetes-managed hosts file (host network).\n"
	aliasesHeader     = "\n# Entries added by HostAliases.\n"
)

// HostsInputs are what a hosts file depends on, besides the pod.
type HostsInputs struct {
	// PodIPs and ClusterDomain are for a pod with a network of its own.
	PodIPs        []netip.Addr
	ClusterDomain string
	// NodeHosts is the content of the node's /etc/hosts, which a pod on the host's
	// network gets instead.
	NodeHosts []byte
}

// HostsFile returns the content of a pod's /etc/hosts, with its host aliases.
func HostsFile(pod *v1.Pod, inputs HostsInputs) ([]byte, error) {
	if err := cmp.Or(checkHostname(pod), checkAliases(pod)); err != nil {
		return nil, err
	}
	var file []byte
	if pod.Spec.HostNetwork {
		file = append([]byte(hostNetworkHeader), inputs.NodeHosts...)
	} else {
		file = []byte(hostsHeader)
		names, full := hostnames(pod, inputs.ClusterDomain)
		if full != "" {
			names = full + "\t" + names
		}
		for _, ip := range inputs.PodIPs {
			file = fmt.Appendf(file, "%s\t%s\n", ip, names)
		}
	}
	if len(pod.Spec.HostAliases) > 0 {
		file = append(file, aliasesHeader...)
	}
	for _, alias := range pod.Spec.HostAliases {
		file = fmt.Appendf(file, "%s\t%s\n", alias.IP, strings.Join(alias.Hostnames, "\t"))
	}
	return file, nil
}

func checkAliases(pod *v1.Pod) error {
	for i, alias := range pod.Spec.HostAliases {
		field := fmt.Sprintf("spec.hostAliases[%d]", i)
		if err := cmp.Or(checkWords(field+".ip", alias.IP), checkWords(field+".hostnames", alias.Hostnames...)); err != nil {
			return err
		}
	}
	return nil
}

// checkWords refuses text that would be more than one word of a hosts file or a
// resolv.conf. Not every pod has been through the API server's validation.
func checkWords(field string, words ...string) error {
	for _, word := range words {
		if strings.ContainsFunc(word, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) || r == '#' }) {
			return fmt.Errorf("%s: %q has a space, a control character or a #", field, word)
		}
	}
	return nil
}
