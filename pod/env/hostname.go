package env

import (
	"cmp"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

const (
	maxLabelLength    = 63
	maxHostnameLength = 64 // the kernel's limit
)

// Hostname returns the name that the kernel reports in a pod that is not on the
// host's network. The cluster's domain is a name such as "cluster.local".
func Hostname(pod *v1.Pod, clusterDomain string) (string, error) {
	if err := checkHostname(pod); err != nil {
		return "", err
	}
	short, full := hostnames(pod, clusterDomain)
	if full == "" || !ptr.Deref(pod.Spec.SetHostnameAsFQDN, false) {
		return short, nil
	}
	if len(full) > maxHostnameLength {
		return "", fmt.Errorf("spec.setHostnameAsFQDN: FQDN %s is too long (%d characters is the max, %d characters requested)", full, maxHostnameLength, len(full))
	}
	return full, nil
}

// hostnames returns the pod's name and, if it has a subdomain, the full one.
func hostnames(pod *v1.Pod, clusterDomain string) (short, full string) {
	if override := ptr.Deref(pod.Spec.HostnameOverride, ""); override != "" {
		return override, ""
	}
	short = cmp.Or(pod.Spec.Hostname, pod.Name)
	if len(short) > maxLabelLength {
		short = strings.TrimRight(short[:maxLabelLength], "-.")
	}
	if pod.Spec.Subdomain != "" {
		full = fmt.Sprintf("%s.%s.%s.svc.%s", short, pod.Spec.Subdomain, pod.Namespace, clusterDomain)
	}
	return short, full
}

func checkHostname(pod *v1.Pod) error {
	return cmp.Or(
		checkWords("metadata.name", pod.Name),
		checkWords("metadata.namespace", pod.Namespace),
		checkWords("spec.hostname", pod.Spec.Hostname),
		checkWords("spec.subdomain", pod.Spec.Subdomain),
		checkWords("spec.hostnameOverride", ptr.Deref(pod.Spec.HostnameOverride, "")),
	)
}
