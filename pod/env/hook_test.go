package env

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func newHook(t *testing.T, options Options) *Hook {
	t.Helper()
	options.RootDir = t.TempDir()
	hook, err := New(options)
	check.Must(t, err)
	return hook
}

func containerArgs(pod *v1.Pod, ips ...string) nodekit.ContainerArgs {
	c := &pod.Spec.Containers[0]
	return nodekit.ContainerArgs{Pod: pod, Container: c, PodIPs: addresses(ips...), Options: &nodekit.ContainerOptions{Command: c.Command, Args: c.Args}}
}

func TestNewNamesABadSetting(t *testing.T) {
	_, err := New(Options{ClusterDNS: append(addresses("10.96.0.10"), netip.Addr{})})
	wantError(t, err, "Options.ClusterDNS[1]")
	_, err = New(Options{ClusterDNS: addresses("fe80::1%a\nb")})
	wantError(t, err, "Options.ClusterDNS")
	_, err = New(Options{ClusterDomain: "a\nb"})
	wantError(t, err, "Options.ClusterDomain")
}

func TestTextThatWouldAddALineIsRefused(t *testing.T) {
	hook := newHook(t, Options{})
	check.Must(t, hook.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: newPod()}))
	for _, text := range []string{"a\nb", "a\rb", "a\x00", "a\u0085b"} {
		for field, edit := range map[string]func(*v1.Pod){
			"metadata.name":                 func(p *v1.Pod) { p.Name = text },
			"metadata.namespace":            func(p *v1.Pod) { p.Namespace = text },
			"spec.hostname":                 func(p *v1.Pod) { p.Spec.Hostname = text },
			"spec.subdomain":                func(p *v1.Pod) { p.Spec.Subdomain = text },
			"spec.hostnameOverride":         func(p *v1.Pod) { p.Spec.HostnameOverride = &text },
			"spec.hostAliases[0].ip":        func(p *v1.Pod) { p.Spec.HostAliases = []v1.HostAlias{{IP: text}} },
			"spec.hostAliases[0].hostnames": func(p *v1.Pod) { p.Spec.HostAliases = []v1.HostAlias{{Hostnames: []string{text}}} },
			"spec.dnsConfig.nameservers":    func(p *v1.Pod) { p.Spec.DNSConfig = &v1.PodDNSConfig{Nameservers: []string{text}} },
			"spec.dnsConfig.searches":       func(p *v1.Pod) { p.Spec.DNSConfig = &v1.PodDNSConfig{Searches: []string{text}} },
			"spec.dnsConfig.options[0]": func(p *v1.Pod) {
				p.Spec.DNSConfig = &v1.PodDNSConfig{Options: []v1.PodDNSConfigOption{{Name: "ndots", Value: &text}}}
			},
		} {
			pod := newPod()
			edit(pod)
			err := hook.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: pod})
			if _, refused := errors.AsType[*nodekit.RefusalError](err); !refused {
				t.Errorf("%s %q is not refused", field, text)
			}
			wantError(t, err, field+":")

			// An adopted pod is never admitted.
			wantError(t, errors.Join(
				hook.ConfigureSandbox(t.Context(), nodekit.SandboxArgs{Pod: pod, Options: &nodekit.SandboxOptions{}}),
				hook.ConfigureContainer(t.Context(), containerArgs(pod, "10.0.0.7")),
			), field+":")
		}
	}
}

func TestEachSandboxGetsTheNodesCurrentResolver(t *testing.T) {
	file := filepath.Join(t.TempDir(), "resolv.conf")
	hook := newHook(t, Options{ResolvConf: file})
	args := nodekit.SandboxArgs{Pod: newPod(), Options: &nodekit.SandboxOptions{}}
	wantError(t, hook.ConfigureSandbox(t.Context(), args), file)
	for _, server := range []string{"192.0.2.1", "192.0.2.2"} {
		check.Must(t, os.WriteFile(file, []byte("nameserver "+server), 0o600))
		check.Must(t, hook.ConfigureSandbox(t.Context(), args))
		check.Equal(t, "sandbox", args.Options.Hostname+" "+describe(*args.Options.DNS), "web ["+server+"] [] []")
	}
}

func TestContainerKeepsEarlierHooksWork(t *testing.T) {
	hook, pod := newHook(t, Options{}), newPod()
	pod.Spec.Containers[0].Env = []v1.EnvVar{field("IP", "status.podIP")}
	wantError(t, hook.ConfigureContainer(t.Context(), containerArgs(pod)), "env IP: the pod or the node has no IP address yet")

	args := containerArgs(pod, "10.0.0.7")
	args.Options.Command, args.Options.Env = []string{"wrapper", "$(IP)"}, []nodekit.EnvVar{{Name: "IP", Value: "earlier"}, {Name: "GPU", Value: "0"}}
	check.Must(t, hook.ConfigureContainer(t.Context(), args))
	check.Equal(t, "variables", lines(args.Options.Env), []string{"IP=10.0.0.7", "GPU=0"})
	check.Equal(t, "command", args.Options.Command, []string{"wrapper", "10.0.0.7"})
}

func TestHostsFileIsRewrittenInPlaceAndOnlyIfWrong(t *testing.T) {
	hook, pod := newHook(t, Options{}), newPod()
	file := filepath.Join(hook.opts.RootDir, "pods", "1", "etc-hosts")
	configure := func(ip string) os.FileInfo {
		args := containerArgs(pod, ip)
		check.Must(t, hook.ConfigureContainer(t.Context(), args))
		check.Equal(t, "mounts", args.Options.Mounts, []nodekit.Mount{{ContainerPath: "/etc/hosts", HostPath: file, SELinuxRelabel: true}})
		content, err := os.ReadFile(file)
		check.Must(t, err)
		check.Equal(t, "hosts file", string(content), hostsHeader+ip+"\tweb\n")
		info, err := os.Stat(file)
		check.Must(t, err)
		return info
	}
	first, past := configure("10.0.0.7"), time.Unix(1e9, 0)
	check.Must(t, os.Chtimes(file, past, past))
	if !configure("10.0.0.7").ModTime().Equal(past) {
		t.Error("a file that was right was written again")
	}
	if !os.SameFile(first, configure("10.0.0.8")) {
		t.Error("the file was replaced, which running containers would not see")
	}

	pod.UID = "../escaped"
	wantError(t, hook.ConfigureContainer(t.Context(), containerArgs(pod, "10.0.0.7")), "metadata.uid")
}
