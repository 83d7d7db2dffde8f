package criruntime

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
)

// safeSysctls affect no other pod, so any pod may set them.
var safeSysctls = []string{
	"kernel.shm_rmid_forced",
	"net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports", "net.ipv4.ip_unprivileged_port_start",
	"net.ipv4.ping_group_range", "net.ipv4.tcp_fin_timeout",
	"net.ipv4.tcp_keepalive_intvl", "net.ipv4.tcp_keepalive_probes", "net.ipv4.tcp_keepalive_time",
	"net.ipv4.tcp_rmem", "net.ipv4.tcp_syncookies", "net.ipv4.tcp_wmem",
}

func validateSysctlPatterns(patterns []string) error {
	for _, pattern := range patterns {
		namespace, _, _ := sysctl.GetNamespace(pattern)
		if namespace == sysctl.UnknownNamespace || strings.Contains(strings.TrimSuffix(pattern, "*"), "*") {
			return fmt.Errorf("criruntime: allowedUnsafeSysctls: %q is not a sysctl, or a prefix ending in *, that is specific to a namespace", pattern)
		}
	}
	return nil
}

// checkSysctl says why a pod may not set a sysctl, or nil.
func (r *Runtime) checkSysctl(pod *v1.Pod, name string) error {
	namespace, name, _ := sysctl.GetNamespace(name)
	allowed := slices.Contains(safeSysctls, name) || slices.ContainsFunc(r.opts.AllowedUnsafeSysctls, func(pattern string) bool {
		_, pattern, isPrefix := sysctl.GetNamespace(pattern)
		if isPrefix {
			return strings.HasPrefix(name, pattern)
		}
		return name == pattern
	})
	switch {
	case !allowed:
		return fmt.Errorf("%q not allowlisted", name)
	case sharesWithHost(pod, namespace):
		return fmt.Errorf("%q not allowed with host %s enabled", name, strings.ToLower(string(namespace)))
	default:
		return nil
	}
}

func validateDefaultSysctls(defaults map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(defaults)) {
		if namespace, _, isPattern := sysctl.GetNamespace(name); namespace == sysctl.UnknownNamespace || isPattern {
			return fmt.Errorf("criruntime: defaultPodSysctls: %q is not a sysctl that is specific to a namespace", name)
		}
	}
	return nil
}

// sharesWithHost reports whether a sysctl of that namespace, if set for the pod, would be the host's.
func sharesWithHost(pod *v1.Pod, namespace sysctl.Namespace) bool {
	switch namespace {
	case sysctl.NetNamespace, sysctl.UTSNamespace:
		return pod.Spec.HostNetwork
	case sysctl.IPCNamespace:
		return pod.Spec.HostIPC
	case sysctl.UserNamespace:
		return !wantsUserNamespace(pod)
	default:
		return true
	}
}

// sysctls are the pod's own, laid over those of the node's defaults that leave the host alone.
func (r *Runtime) sysctls(pod *v1.Pod) map[string]string {
	values := map[string]string{}
	for name, value := range r.opts.DefaultSysctls {
		if namespace, name, _ := sysctl.GetNamespace(name); !sharesWithHost(pod, namespace) {
			values[name] = value
		}
	}
	for _, s := range podSecurity(pod).Sysctls {
		values[sysctl.NormalizeName(s.Name)] = s.Value
	}
	return values
}
