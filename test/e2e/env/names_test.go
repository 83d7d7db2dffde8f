//go:build e2e

package env

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	ownHosts = "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" +
		"fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n"
	aliasHosts = "\n# Entries added by HostAliases.\n192.0.2.7\tone.test\ttwo.test\n2001:db8::7\tsix.test\n"
)

var aliases = []v1.HostAlias{{IP: "192.0.2.7", Hostnames: []string{"one.test", "two.test"}}, {IP: "2001:db8::7", Hostnames: []string{"six.test"}}}

// resolver returns the lines of a pod's resolv.conf by keyword. The kubelet gives options in no order.
func resolver(t *testing.T, pod *testbed.Pod) map[string]string {
	t.Helper()
	lines := map[string]string{}
	for line := range strings.Lines(pod.Exec(t, "main", "cat /etc/resolv.conf")) {
		words := strings.Fields(line)
		if words[0] == "options" {
			slices.Sort(words[1:])
		}
		lines[words[0]] = strings.TrimSpace(lines[words[0]] + " " + strings.Join(words[1:], " "))
	}
	return lines
}

func TestNamesAndResolver(t *testing.T) {
	t.Parallel()
	resolvConf := filepath.Join(t.TempDir(), "resolv.conf")
	check.Must(t, os.WriteFile(resolvConf, []byte("# the node's\nnameserver 10.200.0.53\nsearch old.test\nsearch node.test.\noptions timeout:3 rotate\n"), 0o644))
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.ClusterDNS, c.ClusterDomain, c.ResolverConfig = []string{"10.96.0.10"}, "k8s.test", &resolvConf
	}})
	namespace := node.Cluster.Namespace(t)
	nodeName, err := os.Hostname()
	check.Must(t, err)
	nodeHosts, err := os.ReadFile("/etc/hosts")
	check.Must(t, err)

	searches := namespace + ".svc.k8s.test svc.k8s.test k8s.test node.test"
	clusterDNS := map[string]string{"nameserver": "10.96.0.10", "search": searches, "options": "ndots:5"}
	nodeDNS := map[string]string{"nameserver": "10.200.0.53", "search": "node.test", "options": "rotate timeout:3"}
	long := strings.Repeat("a", 62)
	full := "h.s." + namespace + ".svc.k8s.test"
	cases := []struct {
		name            string
		edit            func(*v1.PodSpec)
		hostname, hosts string // In hosts, IP stands for the pod's address.
		dns             map[string]string
		event           string
	}{
		{name: "plain", edit: func(*v1.PodSpec) {}, hostname: "plain", hosts: ownHosts + "IP\tplain\n", dns: clusterDNS},
		{
			name:     long + "-cut-off",
			edit:     func(s *v1.PodSpec) { s.DNSPolicy, s.HostAliases = v1.DNSDefault, aliases },
			hostname: long, hosts: ownHosts + "IP\t" + long + "\n" + aliasHosts, dns: nodeDNS,
		},
		{
			name: "subdomain",
			edit: func(s *v1.PodSpec) {
				s.Hostname, s.Subdomain, s.DNSPolicy = "h", "s", v1.DNSNone
				s.DNSConfig = &v1.PodDNSConfig{Nameservers: []string{"10.200.0.54"}, Searches: []string{"own.test"}, Options: []v1.PodDNSConfigOption{{Name: "edns0"}}}
			},
			hostname: "h", hosts: ownHosts + "IP\t" + full + "\th\n",
			dns: map[string]string{"nameserver": "10.200.0.54", "search": "own.test", "options": "edns0"},
		},
		{
			name: "fqdn",
			edit: func(s *v1.PodSpec) {
				s.Hostname, s.Subdomain, s.SetHostnameAsFQDN = "h", "s", new(true)
				s.DNSConfig = &v1.PodDNSConfig{
					Nameservers: []string{"10.200.0.54", "10.200.0.55", "10.200.0.56"},
					Searches:    []string{"k8s.test", "own.test"},
					Options:     []v1.PodDNSConfigOption{{Name: "ndots", Value: new("2")}, {Name: "edns0"}},
				}
			},
			hostname: full, hosts: ownHosts + "IP\t" + full + "\th\n",
			dns:   map[string]string{"nameserver": "10.96.0.10 10.200.0.54 10.200.0.55", "search": searches + " own.test", "options": "edns0 ndots:2"},
			event: "DNSConfigForming",
		},
		{
			name:     "host-network",
			edit:     func(s *v1.PodSpec) { s.HostNetwork, s.HostAliases = true, aliases },
			hostname: nodeName, hosts: "# Kubernetes-managed hosts file (host network).\n" + string(nodeHosts) + aliasHosts, dns: nodeDNS,
		},
		{
			name:     "host-network-cluster-first",
			edit:     func(s *v1.PodSpec) { s.HostNetwork, s.DNSPolicy = true, v1.DNSClusterFirstWithHostNet },
			hostname: nodeName, hosts: "# Kubernetes-managed hosts file (host network).\n" + string(nodeHosts), dns: clusterDNS,
		},
		{
			name: "own-hosts-file",
			edit: func(s *v1.PodSpec) {
				s.HostAliases = aliases
				s.Volumes = []v1.Volume{{Name: "hosts", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: "/etc/hosts"}}}}
				s.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "hosts", MountPath: "/etc/hosts", ReadOnly: true}}
			},
			hostname: "own-hosts-file", hosts: string(nodeHosts), dns: clusterDNS,
		},
	}
	pods := make([]*testbed.Pod, len(cases))
	for i, c := range cases {
		spec := testbed.NewPod(c.name, testbed.Idle("main"))
		c.edit(&spec.Spec)
		pods[i] = node.CreatePod(t, spec)
	}
	spec := testbed.NewPod(long, testbed.Idle("main"))
	spec.Spec.Subdomain, spec.Spec.SetHostnameAsFQDN = "s", new(true)
	tooLong := node.CreatePod(t, spec)

	for i, c := range cases {
		ip := pods[i].WaitReady(t).Status.PodIP
		check.Equal(t, c.name+": host name and hosts file", pods[i].Exec(t, "main", "hostname; cat /etc/hosts"),
			c.hostname+"\n"+strings.Replace(c.hosts, "\nIP\t", "\n"+ip+"\t", 1))
		check.Equal(t, c.name+": resolv.conf", resolver(t, pods[i]), c.dns)
		if c.event != "" {
			pods[i].WaitEvent(t, c.event)
		}
	}
	if message := tooLong.WaitEvent(t, "FailedCreatePodSandBox").Message; !strings.Contains(message, "is too long (64 characters is the max") {
		t.Errorf("a name that the kernel can't hold is reported as %q", message)
	}
}

func TestClusterFirstWithoutClusterDNS(t *testing.T) {
	t.Parallel()
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("fallback", testbed.Idle("main")))
	pod.WaitReady(t)
	check.Equal(t, "resolv.conf", resolver(t, pod), map[string]string{"nameserver": "127.0.0.1"})
	pod.WaitEvent(t, "MissingClusterDNS")
}

func TestResolverOptionCannotAddALine(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet writes the line break into resolv.conf")
	spec := testbed.NewPod("option", testbed.Idle("main"))
	spec.Spec.DNSConfig = &v1.PodDNSConfig{Options: []v1.PodDNSConfigOption{{Name: "rotate\nsearch added.test"}}}
	status := testbed.SharedNode(t).CreatePod(t, spec).WaitPhase(t, v1.PodFailed).Status
	if !strings.Contains(status.Message, "spec.dnsConfig.options[0]") {
		t.Errorf("the refusal does not name the field: %q", status.Message)
	}
}
