package config

import (
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kubelet/config/v1beta1"
)

const (
	apiVersion = "kubelet.config.k8s.io/v1beta1"
	kind       = "KubeletConfiguration"
)

func defaultConfiguration() *v1beta1.KubeletConfiguration {
	k := new(v1beta1.KubeletConfiguration)
	setDefaults(k)
	return k
}

// setDefaults fills in what is unset, as the kubelet does for a file. In a field
// that is not a pointer, zero means unset.
func setDefaults(k *v1beta1.KubeletConfiguration) {
	k.APIVersion, k.Kind = apiVersion, kind
	setServerDefaults(k)
	setAPIDefaults(k)
	setPodDefaults(k)
	setImageDefaults(k)
	setResourceDefaults(k)

	fill(&k.Logging.Format, "text")
	fill(&k.Logging.FlushFrequency.Duration.Duration, 5*time.Second)
	k.Logging.FlushFrequency.SerializeAsString = true
	fill(&k.MaxOpenFiles, 1_000_000)
	fill(&k.OOMScoreAdj, new(int32(-999)))
	fill(&k.HairpinMode, v1beta1.PromiscuousBridge)
	fill(&k.MakeIPTablesUtilChains, new(true))
	fill(&k.IPTablesMasqueradeBit, new(int32(14)))
	fill(&k.IPTablesDropBit, new(int32(15)))
}

func fill[T comparable](field *T, value T) {
	var unset T
	if *field == unset {
		*field = value
	}
}

func setServerDefaults(k *v1beta1.KubeletConfiguration) {
	fill(&k.EnableServer, new(true))
	fill(&k.Address, "0.0.0.0")
	fill(&k.Port, 10250)
	fill(&k.HealthzBindAddress, "127.0.0.1")
	fill(&k.HealthzPort, new(int32(10248)))
	fill(&k.Authentication.Anonymous.Enabled, new(false))
	fill(&k.Authentication.Webhook.Enabled, new(true))
	fill(&k.Authentication.Webhook.CacheTTL.Duration, 2*time.Minute)
	fill(&k.Authorization.Mode, v1beta1.KubeletAuthorizationModeWebhook)
	fill(&k.Authorization.Webhook.CacheAuthorizedTTL.Duration, 5*time.Minute)
	fill(&k.Authorization.Webhook.CacheUnauthorizedTTL.Duration, 30*time.Second)
	fill(&k.EnableDebuggingHandlers, new(true))
	fill(&k.EnableDebugFlagsHandler, new(true))
	fill(&k.EnableProfilingHandler, new(true))
	fill(&k.EnableSystemLogHandler, new(true))
	fill(&k.EnableSystemLogQuery, new(false))
	fill(&k.StreamingConnectionIdleTimeout.Duration, 4*time.Hour)
}

func setAPIDefaults(k *v1beta1.KubeletConfiguration) {
	fill(&k.ContentType, "application/vnd.kubernetes.protobuf")
	fill(&k.KubeAPIQPS, new(int32(50)))
	fill(&k.KubeAPIBurst, 100)
	fill(&k.EventRecordQPS, new(int32(50)))
	fill(&k.EventBurst, 100)
	fill(&k.RegisterNode, new(true))
	// Files from before node leases name only the update frequency, and mean both.
	fill(&k.NodeStatusReportFrequency, k.NodeStatusUpdateFrequency)
	fill(&k.NodeStatusReportFrequency.Duration, 5*time.Minute)
	fill(&k.NodeStatusUpdateFrequency.Duration, 10*time.Second)
	fill(&k.NodeLeaseDurationSeconds, 40)
	fill(&k.NodeStatusMaxImages, new(int32(50)))
}

func setPodDefaults(k *v1beta1.KubeletConfiguration) {
	fill(&k.ContainerRuntimeEndpoint, "unix:///run/containerd/containerd.sock")
	fill(&k.RuntimeRequestTimeout.Duration, 2*time.Minute)
	fill(&k.SyncFrequency.Duration, time.Minute)
	fill(&k.FileCheckFrequency.Duration, 20*time.Second)
	fill(&k.HTTPCheckFrequency.Duration, 20*time.Second)
	fill(&k.ResolverConfig, new("/etc/resolv.conf"))
	fill(&k.SeccompDefault, new(false))
	fill(&k.PodLogsDir, "/var/log/pods")
	fill(&k.ContainerLogMaxSize, "10Mi")
	fill(&k.ContainerLogMaxFiles, new(int32(5)))
	fill(&k.ContainerLogMaxWorkers, new(int32(1)))
	fill(&k.ContainerLogMonitorInterval, duration(10*time.Second))
	fill(&k.ConfigMapAndSecretChangeDetectionStrategy, v1beta1.WatchChangeDetectionStrategy)
	fill(&k.EnableControllerAttachDetach, new(true))
	fill(&k.VolumePluginDir, "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/")
	fill(&k.VolumeStatsAggPeriod.Duration, time.Minute)
	fill(&k.MemorySwap.SwapBehavior, "NoSwap")
}

func setImageDefaults(k *v1beta1.KubeletConfiguration) {
	fill(&k.RegistryPullQPS, new(int32(5)))
	fill(&k.RegistryBurst, 10)
	fill(&k.SerializeImagePulls, new(k.MaxParallelImagePulls == nil || *k.MaxParallelImagePulls < 2))
	fill(&k.ImagePullCredentialsVerificationPolicy, v1beta1.NeverVerifyPreloadedImages)
	fill(&k.ImageMinimumGCAge.Duration, 2*time.Minute)
	fill(&k.ImageGCHighThresholdPercent, new(int32(85)))
	fill(&k.ImageGCLowThresholdPercent, new(int32(80)))
}

func setResourceDefaults(k *v1beta1.KubeletConfiguration) {
	fill(&k.MaxPods, 110)
	fill(&k.PodPidsLimit, new(int64(-1)))
	fill(&k.CgroupDriver, "cgroupfs")
	fill(&k.CgroupsPerQOS, new(true))
	fill(&k.FailCgroupV1, new(false))
	fill(&k.FailSwapOn, new(true))
	fill(&k.CPUCFSQuota, new(true))
	fill(&k.CPUCFSQuotaPeriod, duration(100*time.Millisecond))
	fill(&k.CPUManagerPolicy, "none")
	fill(&k.CPUManagerReconcilePeriod.Duration, 10*time.Second)
	fill(&k.MemoryManagerPolicy, v1beta1.NoneMemoryManagerPolicy)
	fill(&k.MemoryReservationPolicy, v1beta1.NoneMemoryReservationPolicy)
	fill(&k.TopologyManagerPolicy, v1beta1.NoneTopologyManagerPolicy)
	fill(&k.TopologyManagerScope, v1beta1.ContainerTopologyManagerScope)
	fill(&k.LocalStorageCapacityIsolation, new(true))
	if k.EnforceNodeAllocatable == nil {
		k.EnforceNodeAllocatable = []string{"pods"}
	}

	fill(&k.EvictionPressureTransitionPeriod.Duration, 5*time.Minute)
	fill(&k.MergeDefaultEvictionSettings, new(false))
	if k.EvictionHard == nil {
		k.EvictionHard = defaultThresholds()
	}
}

func defaultThresholds() map[string]string {
	return map[string]string{
		"memory.available":   "100Mi",
		"nodefs.available":   "10%",
		"nodefs.inodesFree":  "5%",
		"imagefs.available":  "15%",
		"imagefs.inodesFree": "5%",
	}
}

// mergeDefaultThresholds acts on mergeDefaultEvictionSettings. The kubelet does so only for the main file.
func mergeDefaultThresholds(k *v1beta1.KubeletConfiguration) {
	if *k.MergeDefaultEvictionSettings {
		thresholds := defaultThresholds()
		maps.Copy(thresholds, k.EvictionHard)
		k.EvictionHard = thresholds
	}
}

func duration(d time.Duration) *metav1.Duration { return &metav1.Duration{Duration: d} }
