package env

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestNames(t *testing.T) {
	long := strings.Repeat("a", 61)
	for _, c := range []struct {
		spec            v1.PodSpec
		hostname, entry string
	}{
		{v1.PodSpec{}, "web", "web"},
		{v1.PodSpec{Hostname: long + ".-cut"}, long, long},
		{v1.PodSpec{SetHostnameAsFQDN: new(true)}, "web", "web"},
		{v1.PodSpec{Hostname: "h", Subdomain: "s"}, "h", "h.s.shop.svc.k8s\th"},
		{v1.PodSpec{Subdomain: "s", SetHostnameAsFQDN: new(true)}, "web.s.shop.svc.k8s", "web.s.shop.svc.k8s\tweb"},
		{v1.PodSpec{Hostname: "h", Subdomain: "s", HostnameOverride: new("a.b")}, "a.b", "a.b"},
	} {
		pod := newPod()
		pod.Spec = c.spec
		hostname, err := Hostname(pod, "k8s")
		check.Must(t, err)
		check.Equal(t, "host name", hostname, c.hostname)
		hosts, err := HostsFile(pod, HostsInputs{PodIPs: addresses("10.0.0.7", "fd00::7"), ClusterDomain: "k8s"})
		check.Must(t, err)
		check.Equal(t, "hosts file", string(hosts), hostsHeader+"10.0.0.7\t"+c.entry+"\nfd00::7\t"+c.entry+"\n")
	}

	_, err := Hostname(&v1.Pod{Spec: v1.PodSpec{Hostname: long, Subdomain: "s", SetHostnameAsFQDN: new(true)}}, "k8s")
	wantError(t, err, "spec.setHostnameAsFQDN")
}

func TestAliasesFollowTheNodesLastLine(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{HostNetwork: true, HostAliases: []v1.HostAlias{{IP: "192.0.2.7", Hostnames: []string{"a", "b"}}}}}
	hosts, err := HostsFile(pod, HostsInputs{NodeHosts: []byte("192.0.2.1 node")})
	check.Must(t, err)
	check.Equal(t, "hosts file", string(hosts), hostNetworkHeader+"192.0.2.1 node\n# Entries added by HostAliases.\n192.0.2.7\ta\tb\n")
}

// FuzzHostsFile checks that a pod's text never changes the number of lines or of words.
func FuzzHostsFile(f *testing.F) {
	f.Add("web", "192.0.2.7", "alias")
	f.Add("web\n192.0.2.8", "192.0.2.7", "alias")
	f.Add("web", "192.0.2.7\r", "a b")
	f.Add("web", "192.0.2.7", "a\n192.0.2.8\tb")
	f.Fuzz(func(t *testing.T, hostname, ip, alias string) {
		pod := newPod()
		pod.Spec = v1.PodSpec{Hostname: hostname, HostAliases: []v1.HostAlias{{IP: ip, Hostnames: []string{alias}}}}
		hosts, err := HostsFile(pod, HostsInputs{PodIPs: addresses("10.0.0.7")})
		if err != nil {
			return
		}
		const plain = hostsHeader + "ip\tname\n" + aliasesHeader + "ip\talias\n"
		if got := string(hosts); strings.Count(got, "\n") != strings.Count(plain, "\n") || len(strings.Fields(got)) > len(strings.Fields(plain)) {
			t.Errorf("the file has more than it should:\n%s", got)
		}
	})
}
