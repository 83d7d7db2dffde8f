package config

import (
	"reflect"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/preflight"
)

// class says what nodekit does with a field.
type class int

const (
	// supported fields are acted on.
	supported class = iota
	// ignored fields are named in a warning unless they have their default. The
	// node then behaves otherwise than under the kubelet, and the note says how.
	ignored
	// unused fields are named too, but ignoring them changes nothing by itself.
	unused
	// irrelevant fields tune kubelet machinery that nodekit has no use for.
	irrelevant
)

// outcomes has the classes whose fields are reported.
var outcomes = map[class]preflight.Outcome{ignored: preflight.BehavesDifferently, unused: preflight.NoEffect}

// field is one leaf of KubeletConfiguration.
type field struct {
	path  string // JSON names joined by dots
	flag  string // the kubelet's flag for it, if there is one
	class class
	note  string // for the manual, and for a finding about the field
}

// fields classes all of KubeletConfiguration. It drives the flags, the warnings
// and the table in docs/configuration.md.
var fields = []field{
	{"address", "address", supported, ""},
	{"allowedUnsafeSysctls", "allowed-unsafe-sysctls", supported, ""},
	{"authentication.anonymous.enabled", "anonymous-auth", supported, ""},
	{"authentication.webhook.cacheTTL", "authentication-token-webhook-cache-ttl", supported, ""},
	{"authentication.webhook.enabled", "authentication-token-webhook", supported, ""},
	{"authentication.x509.clientCAFile", "client-ca-file", supported, ""},
	{"authorization.mode", "authorization-mode", supported, ""},
	{"authorization.webhook.cacheAuthorizedTTL", "authorization-webhook-cache-authorized-ttl", supported, ""},
	{"authorization.webhook.cacheUnauthorizedTTL", "authorization-webhook-cache-unauthorized-ttl", supported, ""},
	{"cgroupDriver", "cgroup-driver", supported, "Used only if the runtime doesn't name its driver."},
	{"cgroupRoot", "cgroup-root", supported, ""},
	{"cgroupsPerQOS", "cgroups-per-qos", supported, ""},
	{"clusterDNS", "cluster-dns", supported, ""},
	{"clusterDomain", "cluster-domain", supported, ""},
	{"configMapAndSecretChangeDetectionStrategy", "", ignored, "The API server holds a watch for each ConfigMap and Secret that pods use, and changes arrive at once."},
	{"containerLogMaxFiles", "container-log-max-files", supported, ""},
	{"containerLogMaxSize", "container-log-max-size", supported, ""},
	{"containerLogMaxWorkers", "", supported, ""},
	{"containerLogMonitorInterval", "", supported, ""},
	{"containerRuntimeEndpoint", "container-runtime-endpoint", supported, ""},
	{"contentType", "kube-api-content-type", ignored, "Requests to the API server are in protobuf, which a proxy on the way must pass."},
	{"cpuCFSQuota", "cpu-cfs-quota", supported, ""},
	{"cpuCFSQuotaPeriod", "cpu-cfs-quota-period", supported, "Needs no feature gate."},
	{"cpuManagerPolicy", "cpu-manager-policy", supported, "May change under running pods."},
	{"cpuManagerPolicyOptions", "cpu-manager-policy-options", supported, "All six, with no feature gate."},
	{"cpuManagerReconcilePeriod", "cpu-manager-reconcile-period", supported, "How often to look for CPU hotplug. Containers are moved at once."},
	{"crashLoopBackOff.maxContainerRestartPeriod", "", supported, "5m, or 1m with the gate ReduceDefaultCrashLoopBackOffDecay."},
	{"defaultPodSysctls", "", supported, "Not set in a namespace that the pod shares with the host."},
	{"enableContentionProfiling", "contention-profiling", supported, "Fills /debug/pprof/block."},
	{"enableControllerAttachDetach", "enable-controller-attach-detach", ignored, "The node attaches no volume itself, so a pod that needs one waits for the controller."},
	{"enableDebugFlagsHandler", "", supported, "Serves PUT /debug/flags/v, which changes the log's verbosity."},
	{"enableDebuggingHandlers", "enable-debugging-handlers", supported, ""},
	{"enableProfilingHandler", "", supported, "Serves /debug/pprof/profile and the named profiles, such as heap."},
	{"enableServer", "enable-server", supported, ""},
	{"enableSystemLogHandler", "", supported, "Serves /var/log at /logs."},
	{"enableSystemLogQuery", "", supported, "Off if the gate NodeLogQuery is turned off."},
	{"enforceNodeAllocatable", "enforce-node-allocatable", supported, ""},
	{"eventBurst", "event-burst", supported, ""},
	{"eventRecordQPS", "event-qps", supported, "0 lifts the limit."},
	{"evictionHard", "eviction-hard", supported, "Also lowers allocatable memory and storage."},
	{"evictionMaxPodGracePeriod", "eviction-max-pod-grace-period", supported, "If negative, a pod gets its own grace period."},
	{"evictionMinimumReclaim", "eviction-minimum-reclaim", supported, ""},
	{"evictionPressureTransitionPeriod", "eviction-pressure-transition-period", supported, ""},
	{"evictionSoft", "eviction-soft", supported, ""},
	{"evictionSoftGracePeriod", "eviction-soft-grace-period", supported, ""},
	{"failCgroupV1", "fail-cgroupv1", supported, ""},
	{"failSwapOn", "fail-swap-on", supported, ""},
	{"featureGates", "feature-gates", supported, "Merged by key, from the flag too."},
	{"fileCheckFrequency", "file-check-frequency", supported, ""},
	{"hairpinMode", "hairpin-mode", irrelevant, "Up to the CNI plugin."},
	{"healthzBindAddress", "healthz-bind-address", supported, ""},
	{"healthzPort", "healthz-port", supported, "0 turns it off."},
	{"httpCheckFrequency", "http-check-frequency", supported, ""},
	{"imageGCHighThresholdPercent", "image-gc-high-threshold", supported, ""},
	{"imageGCLowThresholdPercent", "image-gc-low-threshold", supported, "Must be below the high threshold."},
	{"imageMaximumGCAge", "", supported, ""},
	{"imageMinimumGCAge", "minimum-image-ttl-duration", supported, ""},
	{"imagePullCredentialsVerificationPolicy", "", supported, "NeverVerify if the gate KubeletEnsureSecretPulledImages is off."},
	{"imageServiceEndpoint", "image-service-endpoint", supported, ""},
	{"iptablesDropBit", "", irrelevant, "The kubelet ignores it too."},
	{"iptablesMasqueradeBit", "", irrelevant, "The kubelet ignores it too."},
	{"kernelMemcgNotification", "kernel-memcg-notification", irrelevant, "The kernel is always asked to report a shortage of memory."},
	{"kubeAPIBurst", "kube-api-burst", supported, ""},
	{"kubeAPIQPS", "kube-api-qps", supported, ""},
	{"kubeReserved", "kube-reserved", supported, ""},
	{"kubeReservedCgroup", "kube-reserved-cgroup", supported, ""},
	{"kubeletCgroups", "kubelet-cgroups", supported, "The agent moves itself there, and /stats/summary shows its usage."},
	{"localStorageCapacityIsolation", "local-storage-capacity-isolation", supported, "Decides whether the node offers ephemeral-storage, and evicts pods that exceed their limits on it."},
	{"logging.flushFrequency", "", irrelevant, "Logs are not buffered."},
	{"logging.format", "logging-format", supported, "`text` or `json`."},
	{"logging.options.json.infoBufferSize", "", irrelevant, "Logs are not buffered."},
	{"logging.options.json.splitStream", "log-json-split-stream", supported, "Only errors go to standard error, and the rest to standard output. Needs no feature gate."},
	{"logging.options.text.infoBufferSize", "", irrelevant, "Logs are not buffered."},
	{"logging.options.text.splitStream", "log-text-split-stream", supported, "The same for text."},
	{"logging.verbosity", "v", supported, ""},
	{"logging.vmodule", "vmodule", supported, "Only for text. The patterns match the names of nodekit's files and client-go's."},
	{"makeIPTablesUtilChains", "make-iptables-util-chains", supported, "Keeps KUBE-FIREWALL, which shields loopback services from other hosts."},
	{"maxOpenFiles", "max-open-files", supported, "As far as the process may raise its limit."},
	{"maxParallelImagePulls", "", supported, ""},
	{"maxPods", "max-pods", supported, ""},
	{"memoryManagerPolicy", "memory-manager-policy", supported, "May change under running pods."},
	{"memoryReservationPolicy", "", supported, "Needs cgroup v2. A change reaches running containers."},
	{"memorySwap.swapBehavior", "", supported, "On cgroup v1 containers get no swap."},
	{"memoryThrottlingFactor", "", supported, "Needs cgroup v2. Unset, nothing is throttled."},
	{"mergeDefaultEvictionSettings", "", supported, "Only in the main file, as with the kubelet."},
	{"nodeLeaseDurationSeconds", "", supported, ""},
	{"nodeStatusMaxImages", "node-status-max-images", supported, "-1 lifts the limit."},
	{"nodeStatusReportFrequency", "", supported, "Follows nodeStatusUpdateFrequency if the main file sets only that."},
	{"nodeStatusUpdateFrequency", "node-status-update-frequency", supported, ""},
	{"oomScoreAdj", "oom-score-adj", supported, ""},
	{"podCIDR", "pod-cidr", supported, "Used until the Node has one."},
	{"podLogsDir", "", supported, ""},
	{"podPidsLimit", "pod-max-pids", supported, ""},
	{"podsPerCore", "pods-per-core", supported, ""},
	{"port", "port", supported, ""},
	{"preloadedImagesVerificationAllowlist", "", supported, "Needs the policy NeverVerifyAllowlistedImages."},
	{"protectKernelDefaults", "protect-kernel-defaults", supported, "A kernel setting that differs then stops the agent, and is not changed."},
	{"providerID", "provider-id", supported, ""},
	{"qosReserved", "qos-reserved", supported, "Needs the feature gate `QOSReserved`."},
	{"readOnlyPort", "read-only-port", supported, "Shows pods, stats and metrics to anyone. 0 turns it off."},
	{"registerNode", "register-node", supported, ""},
	{"registerWithTaints", "register-with-taints", supported, ""},
	{"registryBurst", "registry-burst", supported, ""},
	{"registryPullQPS", "registry-qps", supported, ""},
	{"reservedMemory", "reserved-memory", supported, ""},
	{"reservedSystemCPUs", "reserved-cpus", supported, "Lowers allocatable CPU. Only strict-cpu-reservation keeps pods off them."},
	{"resolvConf", "resolv-conf", supported, ""},
	{"rotateCertificates", "rotate-certificates", supported, ""},
	{"runOnce", "runonce", ignored, "The agent keeps running. Kubernetes has removed this mode."},
	{"runtimeRequestTimeout", "runtime-request-timeout", supported, ""},
	{"seccompDefault", "seccomp-default", supported, ""},
	{"serializeImagePulls", "serialize-image-pulls", supported, "False if the main file sets maxParallelImagePulls above 1."},
	{"serverTLSBootstrap", "rotate-server-certificates", supported, ""},
	{"showHiddenMetricsForVersion", "", irrelevant, ""},
	{"shutdownGracePeriod", "", supported, "Needs systemd-logind, whose InhibitDelayMaxSec the agent raises."},
	{"shutdownGracePeriodByPodPriority", "", supported, "In place of the other two."},
	{"shutdownGracePeriodCriticalPods", "", supported, "The last part of shutdownGracePeriod."},
	{"singleProcessOOMKill", "", supported, ""},
	{"staticPodPath", "pod-manifest-path", supported, ""},
	{"staticPodURL", "manifest-url", supported, "Its user, password and query are never shown or saved."},
	{"staticPodURLHeader", "manifest-url-header", supported, "The values are never shown or saved, and go to no other host or port."},
	{"streamingConnectionIdleTimeout", "streaming-connection-idle-timeout", irrelevant, "Up to the runtime, as with the kubelet."},
	{"syncFrequency", "sync-frequency", supported, "Only for what has no event: how often CSI claims are checked for growth, and volumes are published again."},
	{"systemCgroups", "system-cgroups", supported, "Processes in the root cgroup are moved there."},
	{"systemReserved", "system-reserved", supported, ""},
	{"systemReservedCgroup", "system-reserved-cgroup", supported, ""},
	{"tlsCertFile", "tls-cert-file", supported, ""},
	{"tlsCipherSuites", "tls-cipher-suites", supported, ""},
	{"tlsCurvePreferences", "", supported, ""},
	{"tlsMinVersion", "tls-min-version", supported, ""},
	{"tlsPrivateKeyFile", "tls-private-key-file", supported, ""},
	{"topologyManagerPolicy", "topology-manager-policy", supported, ""},
	{"topologyManagerPolicyOptions", "topology-manager-policy-options", supported, "Both, with no feature gate. Up to 64 NUMA nodes need no option."},
	{"topologyManagerScope", "topology-manager-scope", supported, ""},
	{"tracing", "", supported, "`endpoint` and `samplingRatePerMillion`."},
	{"userNamespaces", "", supported, "idsPerPod may change under running pods, which keep their IDs."},
	{"volumePluginDir", "volume-plugin-dir", unused, "There is no FlexVolume. A pod that uses it is refused."},
	{"volumeStatsAggPeriod", "volume-stats-agg-period", supported, "How long the usage of a persistent volume, or of one with many files, is kept. It is measured on demand."},
}

// in returns the field's settable value in k.
func (f field) in(k *v1beta1.KubeletConfiguration) reflect.Value {
	value := reflect.ValueOf(k).Elem()
	for name := range strings.SplitSeq(f.path, ".") {
		value = value.FieldByIndex(jsonFields(value.Type())[name].Index)
	}
	return value
}

// separator is what the field's flag has between a key and its value, if not "=".
func (f field) separator() string {
	switch f.path {
	case "evictionHard", "evictionSoft":
		return "<"
	case "staticPodURLHeader":
		return ":"
	default:
		return ""
	}
}

// jsonFieldsCache spares a load hundreds of walks of KubeletConfiguration.
var jsonFieldsCache sync.Map

// jsonFields returns a struct's fields by their JSON names, in a map that is shared.
func jsonFields(t reflect.Type) map[string]reflect.StructField {
	if cached, ok := jsonFieldsCache.Load(t); ok {
		return cached.(map[string]reflect.StructField)
	}
	byName := make(map[string]reflect.StructField)
	for _, f := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" && name != "-" {
			byName[name] = f
		}
	}
	jsonFieldsCache.Store(t, byName)
	return byName
}

// checkSupport reports the fields that are set although nothing acts on them.
func checkSupport(k *v1beta1.KubeletConfiguration, r *report) {
	defaults := defaultConfiguration()
	for _, f := range fields {
		outcome, reported := outcomes[f.class]
		if reported && !equality.Semantic.DeepEqual(f.in(k).Interface(), f.in(defaults).Interface()) {
			r.notActedOn(f.path, effect{outcome, f.note})
		}
	}
}
