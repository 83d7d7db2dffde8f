package config

// gatesByStage has the gates of kubelet 1.34 that bear on a node. The empty stage is GA.
var gatesByStage = map[string][]Gate{
	"ALPHA": {
		"CPUManagerPolicyAlphaOptions", "CSIVolumeHealth", "ClientsAllowCBOR", "ClientsPreferCBOR", "ComponentFlagz",
		"ComponentStatusz", "ContainerRestartRules", "ContainerStopSignals", "CustomCPUCFSQuotaPeriod",
		"DRAExtendedResource", "EnvFiles", "EventedPLEG", "HostnameOverride", "InPlacePodVerticalScalingExclusiveCPUs",
		"InPlacePodVerticalScalingExclusiveMemory", "KubeletCrashLoopBackOffMax", "KubeletEnsureSecretPulledImages",
		"KubeletInUserNamespace", "LoggingAlphaOptions", "MemoryQoS", "PodAndContainerStatsFromCRI",
		"PodCertificateRequest", "PodLogsQuerySplitStreams", "QOSReserved", "ReduceDefaultCrashLoopBackOffDecay",
		"ResourceHealthStatus", "RuntimeClassInImageCriApi", "TopologyManagerPolicyAlphaOptions",
	},
	"BETA": {
		"CPUManagerPolicyBetaOptions", "ClusterTrustBundleProjection", "ContainerCheckpoint", "ContextualLogging",
		"DisableCPUQuotaWithExclusiveCPUs", "GracefulNodeShutdown", "GracefulNodeShutdownBasedOnPodPriority",
		"ImageMaximumGCAge", "ImageVolume", "InPlacePodVerticalScaling", "KubeletFineGrainedAuthz", "KubeletPSI",
		"KubeletPodResourcesDynamicResources", "KubeletPodResourcesGet", "KubeletSeparateDiskGC",
		"KubeletServiceAccountTokenForCredentialProviders", "LocalStorageCapacityIsolationFSQuotaMonitoring",
		"LoggingBetaOptions", "MutableCSINodeAllocatableCount", "NodeLogQuery", "PodLevelResources",
		"PodObservedGenerationTracking", "PodReadyToStartContainersCondition", "PreventStaticPodAPIReferences",
		"ProcMountType", "ReloadKubeletServerCertificateFile", "RotateKubeletServerCertificate", "SELinuxChangePolicy",
		"SELinuxMount", "SELinuxMountReadWriteOncePod", "SupplementalGroupsPolicy", "SystemdWatchdog",
		"TopologyManagerPolicyBetaOptions", "UserNamespacesSupport",
	},
	"": {
		"CPUManagerPolicyOptions", "DynamicResourceAllocation", "ExecProbeTimeout", "KubeletCgroupDriverFromCRI",
		"KubeletTracing", "MemoryManager", "NodeSwap", "PodLifecycleSleepAction", "PodLifecycleSleepActionAllowZero",
		"RecursiveReadOnlyMounts", "RelaxedDNSSearchValidation", "RelaxedEnvironmentVariableValidation",
		"SidecarContainers", "SizeMemoryBackedVolumes", "TopologyManagerPolicyOptions",
	},
}

// Stages returns the stage in kubelet 1.34 of each of its gates that bears on a node:
// ALPHA, BETA, DEPRECATED, or "" for GA.
func Stages() map[Gate]string {
	stages := map[Gate]string{}
	for stage, gates := range gatesByStage {
		for _, gate := range gates {
			stages[gate] = stage
		}
	}
	return stages
}
