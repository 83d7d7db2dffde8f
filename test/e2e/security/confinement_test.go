//go:build e2e

package security

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// defaultCapabilities are those that containerd grants unless told otherwise.
const defaultCapabilities = 0xa80425fb

// status prints a field of the status of a container's first process.
func status(field string) string { return "sed -n 's/^" + field + "://p' /proc/1/status" }

// access prints ro or rw for a mount point, and nothing for any other path.
func access(path string) string {
	return `awk '$5 == "` + path + `" { print substr($6, 1, 2) }' /proc/self/mountinfo`
}

func mask(capabilities uint64) string { return fmt.Sprintf("%016x", capabilities) }

func TestCapabilitiesAndPrivileges(t *testing.T) {
	t.Parallel()
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("privileges",
		testbed.Idle("default"),
		confined("changed", v1.SecurityContext{Capabilities: &v1.Capabilities{Add: []v1.Capability{"NET_ADMIN"}, Drop: []v1.Capability{"CHOWN"}}}),
		confined("restricted", v1.SecurityContext{
			Capabilities:             &v1.Capabilities{Add: []v1.Capability{"NET_BIND_SERVICE"}, Drop: []v1.Capability{"ALL"}},
			AllowPrivilegeEscalation: new(false),
			ReadOnlyRootFilesystem:   new(true),
		}),
		confined("non-root", v1.SecurityContext{RunAsUser: new(int64(1000)), AllowPrivilegeEscalation: new(true)}),
		confined("privileged", v1.SecurityContext{Privileged: new(true)}),
	))
	pod.WaitReady(t)

	const write, chown = "touch /tmp/file && echo written", "touch /tmp/own; chown 1 /tmp/own && echo changed"
	pod.Expect(t, "default", testbed.Outputs{
		status("CapEff"): mask(defaultCapabilities), status("NoNewPrivs"): "0",
		write: "written", chown: "changed", access("/sys"): "ro",
	})
	pod.Expect(t, "changed", testbed.Outputs{
		status("CapEff"): mask(defaultCapabilities&^(1<<unix.CAP_CHOWN) | 1<<unix.CAP_NET_ADMIN),
		chown:            "chown: /tmp/own: Operation not permitted",
	})
	pod.Expect(t, "restricted", testbed.Outputs{
		status("CapBnd"): mask(1 << unix.CAP_NET_BIND_SERVICE), status("NoNewPrivs"): "1",
		write: "touch: /tmp/file: Read-only file system",
	})
	pod.Expect(t, "non-root", testbed.Outputs{status("CapEff"): mask(0), status("CapBnd"): mask(defaultCapabilities), status("NoNewPrivs"): "0"})

	own, err := os.ReadFile("/proc/self/status")
	check.Must(t, err)
	pod.Expect(t, "privileged", testbed.Outputs{
		status("CapEff"): string(regexp.MustCompile(`CapEff:\s*(\w+)`).FindSubmatch(own)[1]),
		access("/sys"):   "rw", access("/proc/sys"): "", access("/proc/interrupts"): "", access("/sys/firmware"): "",
	})
}

func TestMaskedAndReadOnlyPaths(t *testing.T) {
	t.Parallel()
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("masked", testbed.Idle("main")))
	pod.WaitReady(t)

	// Which of these exist depends on the kernel.
	want := testbed.Outputs{}
	for _, path := range []string{
		"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats", "/proc/sched_debug",
		"/proc/scsi", "/proc/timer_list", "/proc/timer_stats", "/sys/devices/virtual/powercap", "/sys/firmware",
	} {
		if _, err := os.Stat(path); err == nil {
			want["stat -f -c %T "+path] = "tmpfs"
		}
	}
	for _, path := range []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"} {
		if _, err := os.Stat(path); err == nil {
			want[access(path)] = "ro"
		}
	}
	pod.Expect(t, "main", want)
}

func seccomp(kind v1.SeccompProfileType, profile string) v1.SecurityContext {
	security := v1.SecurityContext{SeccompProfile: &v1.SeccompProfile{Type: kind}}
	if profile != "" {
		security.SeccompProfile.LocalhostProfile = &profile
	}
	return security
}

func TestSeccomp(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	testbed.WriteFile(t, filepath.Join(node.RootDir, "seccomp/team/no-mkdir.json"),
		`{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}`)
	spec := testbed.NewPod("profiles",
		testbed.Idle("inherits"),
		confined("unconfined", seccomp(v1.SeccompProfileTypeUnconfined, "")),
		confined("localhost", seccomp(v1.SeccompProfileTypeLocalhost, "team/no-mkdir.json")),
	)
	spec.Spec.SecurityContext = &v1.PodSecurityContext{SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault}}
	pod := node.CreatePod(t, spec)
	other := node.CreatePod(t, testbed.NewPod("other", testbed.Idle("unset"), confined("missing", seccomp(v1.SeccompProfileTypeLocalhost, "absent.json"))))

	const mkdir = "mkdir /tmp/dir && echo made"
	pod.WaitReady(t)
	pod.Expect(t, "inherits", testbed.Outputs{status("Seccomp_filters"): filters(t, 1), mkdir: "made"})
	pod.Expect(t, "unconfined", testbed.Outputs{status("Seccomp_filters"): filters(t, 0), mkdir: "made"})
	pod.Expect(t, "localhost", testbed.Outputs{status("Seccomp_filters"): filters(t, 1), mkdir: "mkdir: can't create directory '/tmp/dir': Operation not permitted"})

	check.Contains(t, "why a container without its profile waits", waitingFor(t, other, "missing", "CreateContainerError"), "seccomp/absent.json")
	other.WaitContainer(t, "unset", "running", func(s v1.ContainerStatus) bool { return s.State.Running != nil })
	other.Expect(t, "unset", testbed.Outputs{status("Seccomp_filters"): filters(t, 0)})
}

// filters adds to the number of seccomp filters that the test itself runs under.
func filters(t *testing.T, added int) string {
	t.Helper()
	own, err := os.ReadFile("/proc/self/status")
	check.Must(t, err)
	_, rest, _ := strings.Cut(string(own), "Seccomp_filters:")
	var inherited int
	_, err = fmt.Sscan(rest, &inherited)
	check.Must(t, err)
	return fmt.Sprint(inherited + added)
}

func TestNodeSettings(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.SeccompDefault, c.AllowedUnsafeSysctls = new(true), []string{"net.core.somaxconn", "kernel.msg*"}
	}})
	spec := withSysctls(v1.Sysctl{Name: "net.core.somaxconn", Value: "777"}, v1.Sysctl{Name: "kernel.msgmax", Value: "4444"})
	spec.Spec.Containers = append(spec.Spec.Containers, confined("unconfined", seccomp(v1.SeccompProfileTypeUnconfined, "")))
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)
	pod.Expect(t, "main", testbed.Outputs{status("Seccomp_filters"): filters(t, 1), "sysctl -n net.core.somaxconn kernel.msgmax": "777 4444"})
	pod.Expect(t, "unconfined", testbed.Outputs{status("Seccomp_filters"): filters(t, 0)})
}

func withSysctls(sysctls ...v1.Sysctl) *v1.Pod {
	pod := testbed.NewPod("sysctls", testbed.Idle("main"))
	pod.Spec.SecurityContext = &v1.PodSecurityContext{Sysctls: sysctls}
	return pod
}

func TestSafeSysctls(t *testing.T) {
	t.Parallel()
	spec, want := withSysctls(), testbed.Outputs{}
	for name, value := range map[string]string{
		"kernel.shm_rmid_forced": "1", "net.ipv4.ip_local_port_range": "20000 30000", "net.ipv4.ip_local_reserved_ports": "25000",
		"net.ipv4.ip_unprivileged_port_start": "80", "net.ipv4.ping_group_range": "5 6", "net/ipv4/tcp_fin_timeout": "17",
		"net.ipv4.tcp_keepalive_intvl": "18", "net.ipv4.tcp_keepalive_probes": "3", "net.ipv4.tcp_keepalive_time": "19",
		"net.ipv4.tcp_rmem": "4096 8192 16384", "net.ipv4.tcp_wmem": "4096 8192 32768", "net.ipv4.tcp_syncookies": "0",
	} {
		spec.Spec.SecurityContext.Sysctls = append(spec.Spec.SecurityContext.Sysctls, v1.Sysctl{Name: name, Value: value})
		want["cat /proc/sys/"+strings.ReplaceAll(name, ".", "/")] = value
	}
	pod := testbed.SharedNode(t).CreatePod(t, spec)
	pod.WaitReady(t)
	pod.Expect(t, "main", want)
}

func TestUnsafeSysctlIsRefused(t *testing.T) {
	t.Parallel()
	status := testbed.SharedNode(t).CreatePod(t, withSysctls(v1.Sysctl{Name: "net.core.somaxconn", Value: "777"})).WaitPhase(t, v1.PodFailed).Status
	check.Contains(t, "the reason", status.Reason, "SysctlForbidden")
	check.Contains(t, "the message", status.Message, `forbidden sysctl: "net.core.somaxconn" not allowlisted`)
}

// The bed's runtimes never apply AppArmor, so a pod that wants a profile must not run on any host.
func TestAppArmorIsNeverIgnored(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	enabled, _ := os.ReadFile("/sys/module/apparmor/parameters/enabled")
	_, noInterface := os.Stat("/sys/kernel/security/apparmor")

	ofPod := testbed.NewPod("of-pod", testbed.Idle("main"))
	ofPod.Spec.SecurityContext = &v1.PodSecurityContext{AppArmorProfile: &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}}
	ofContainer := testbed.NewPod("of-container", confined("main", v1.SecurityContext{
		AppArmorProfile: &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost, LocalhostProfile: new("web")},
	}))
	for _, spec := range []*v1.Pod{ofPod, ofContainer} {
		pod := node.CreatePod(t, spec)
		if noInterface == nil && bytes.HasPrefix(enabled, []byte("Y")) {
			check.Contains(t, "why the container waits", waitingFor(t, pod, "main", "CreateContainerError"), "apparmor")
			continue
		}
		status := pod.WaitPhase(t, v1.PodFailed).Status
		check.Contains(t, "the reason", status.Reason, "AppArmor")
		check.Contains(t, "the message", status.Message, "AppArmor is not enabled on the host")
	}
	node.CreatePod(t, testbed.NewPod("unconfined", confined("main", v1.SecurityContext{
		AppArmorProfile: &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeUnconfined},
	}))).WaitReady(t)
}

// The bed's runtimes have SELinux off. The options are accepted, and passed on all the same.
func TestSELinuxOptionsReachTheRuntime(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	spec := testbed.NewPod("selinux", testbed.Idle("inherits"), confined("own", v1.SecurityContext{
		SELinuxOptions: &v1.SELinuxOptions{User: "system_u", Role: "system_r", Type: "spc_t", Level: "s0:c3,c4"},
	}))
	spec.Spec.SecurityContext = &v1.PodSecurityContext{SELinuxOptions: &v1.SELinuxOptions{Level: "s0:c1,c2"}}
	pod := node.CreatePod(t, spec)
	ready := pod.WaitReady(t)
	for name, want := range map[string]string{
		"inherits": `"selinux_options":{"level":"s0:c1,c2"}`,
		"own":      `"selinux_options":{"user":"system_u","role":"system_r","type":"spc_t","level":"s0:c3,c4"}`,
	} {
		_, id, _ := strings.Cut(testbed.ContainerStatus(ready, name).ContainerID, "://")
		response, err := node.Runtime.CRI.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
		check.Must(t, err)
		check.Contains(t, "the runtime's record of "+name, response.Info["info"], want)
	}
}
