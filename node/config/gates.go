package config

import (
	"maps"
	"slices"
)

// Gate is the name of one of the kubelet's feature gates.
type Gate string

const (
	reduceBackOff      Gate = "ReduceDefaultCrashLoopBackOffDecay"
	qosReserved        Gate = "QOSReserved"
	verifyPulledImages Gate = "KubeletEnsureSecretPulledImages"
	flagz              Gate = "ComponentFlagz"
)

// switchableGates are honoured either way. The values are the defaults.
var switchableGates = map[Gate]bool{
	"MemoryQoS":                 true,
	reduceBackOff:               false,
	"InPlacePodVerticalScaling": true,
	"ContainerCheckpoint":       true,
	"ContainerStopSignals":      false,
	"CSIVolumeHealth":           false,
	"NodeLogQuery":              true,
	"ExecProbeTimeout":          true,
	"GracefulNodeShutdown":      true,
	qosReserved:                 false,
	"SELinuxMount":              false,
	verifyPulledImages:          true,
	flagz:                       false,
	"ComponentStatusz":          false,

	"LocalStorageCapacityIsolationFSQuotaMonitoring": false,
}

// gatesAlwaysOn stand for behaviour that nodekit has and can't turn off.
var gatesAlwaysOn = []Gate{
	"CPUManagerPolicyAlphaOptions", "CPUManagerPolicyBetaOptions", "CPUManagerPolicyOptions",
	"DisableCPUQuotaWithExclusiveCPUs", "KubeletPodResourcesGet",
	"ContainerRestartRules", "ContextualLogging", "CustomCPUCFSQuotaPeriod", "EventedPLEG",
	"HostnameOverride", "ImageMaximumGCAge", "ImageVolume", "KubeletCgroupDriverFromCRI", "KubeletCrashLoopBackOffMax",
	"KubeletFineGrainedAuthz", "PodAndContainerStatsFromCRI", "PodLevelResources", "PodLifecycleSleepAction",
	"PodLifecycleSleepActionAllowZero", "PodObservedGenerationTracking", "PodReadyToStartContainersCondition",
	"PreventStaticPodAPIReferences", "ProcMountType", "RecursiveReadOnlyMounts", "RelaxedDNSSearchValidation",
	"RelaxedEnvironmentVariableValidation", "ReloadKubeletServerCertificateFile", "RotateKubeletServerCertificate",
	"KubeletPSI", "NodeSwap", "SidecarContainers", "SizeMemoryBackedVolumes", "SupplementalGroupsPolicy",
	"DRAExtendedResource", "DynamicResourceAllocation", "KubeletPodResourcesDynamicResources", "ResourceHealthStatus",
	"KubeletServiceAccountTokenForCredentialProviders", "PodsAPI", "SystemdWatchdog",
	"MutableCSINodeAllocatableCount", "SELinuxChangePolicy", "SELinuxMountReadWriteOncePod",
	"MemoryManager", "TopologyManagerPolicyAlphaOptions", "TopologyManagerPolicyBetaOptions", "TopologyManagerPolicyOptions",
	"GracefulNodeShutdownBasedOnPodPriority", "DefaultPodSysctls", "EnvFiles", "NodeDeclaredFeatures",
	"UserNamespacesSupport", "UserNamespacesHostNetworkSupport", "VolumeBindMountOptions", "RestartAllContainersOnContainerExits",
	"InPlacePodLevelResourcesVerticalScaling", "InPlacePodVerticalScalingInitContainers",
	"ClusterTrustBundleProjection", "PodCertificateRequest",
	"KubeletTracing", "LoggingAlphaOptions", "LoggingBetaOptions",
}

// gatesAlwaysOff stand for behaviour that nodekit doesn't have.
var gatesAlwaysOff = []Gate{
	"AllAlpha", "AllBeta",
	"ClientsAllowCBOR", "ClientsPreferCBOR",
	"InPlacePodVerticalScalingExclusiveCPUs", "InPlacePodVerticalScalingExclusiveMemory", "KubeletInUserNamespace",
	"KubeletSeparateDiskGC", "PodLogsQuerySplitStreams", "RuntimeClassInImageCriApi",
}

// foreignGates are known to the kubelet but change nothing that a node does.
// Clusters often pass one list of gates to every component.
var foreignGates = []Gate{
	"APIResponseCompression", "APIServerIdentity", "APIServingWithRoutine", "AllowParsingUserUIDFromCertAuth",
	"AllowUnsafeMalformedObjectDeletion", "CBORServingAndStorage", "ClearingNominatedNodeNameAfterBinding",
	"CloudControllerManagerWebhook", "ClusterTrustBundle", "ConcurrentWatchObjectDecode", "CoordinatedLeaderElection",
	"CrossNamespaceVolumeDataSource", "DRAAdminAccess", "DRAConsumableCapacity", "DRADeviceBindingConditions",
	"DRADeviceTaints", "DRAPartitionableDevices", "DRAPrioritizedList", "DRAResourceClaimDeviceStatus",
	"DRASchedulerFilterTimeout", "DeclarativeValidation", "DeclarativeValidationTakeover",
	"DeploymentReplicaSetTerminatingReplicas", "DetectCacheInconsistency", "ExternalServiceAccountTokenSigner",
	"HPAConfigurableTolerance", "HPAScaleToZero", "InOrderInformers", "InTreePluginPortworxUnregister",
	"InformerResourceVersion", "JobManagedBy", "ListFromCacheSnapshot", "MatchLabelKeysInPodTopologySpread",
	"MatchLabelKeysInPodTopologySpreadSelectorMerge", "MaxUnavailableStatefulSet", "MutatingAdmissionPolicy",
	"NominatedNodeNameForExpectation", "OpenAPIEnums", "PodDeletionCost", "PodTopologyLabelsAdmission",
	"PortForwardWebsockets", "PreferSameTrafficDistribution", "RelaxedServiceNameValidation", "RemoteRequestHeaderUID",
	"SchedulerAsyncAPICalls", "SchedulerAsyncPreemption", "SchedulerPopFromBackoffQ",
	"ServiceAccountNodeAudienceRestriction", "SizeBasedListCostEstimate", "StatefulSetSemanticRevisionComparison",
	"StorageCapacityScoring", "StorageVersionAPI", "StorageVersionHash", "StorageVersionMigrator",
	"StrictIPCIDRValidation", "StructuredAuthenticationConfigurationEgressSelector",
	"TokenRequestServiceAccountUIDValidation", "TranslateStreamCloseWebsocketRequests",
	"UnauthenticatedHTTP2DOSMitigation", "UnknownVersionInteroperabilityProxy", "UserNamespacesPodSecurityStandards",
	"WatchCacheInitializationPostStartHook", "WatchList", "WatchListClient", "WindowsCPUAndMemoryAffinity",
	"WindowsGracefulNodeShutdown",
}

// Enabled reports whether the behaviour behind a gate is in effect. For a gate
// that nodekit doesn't know, such as a vendor's, it is what the user set.
func (c *Config) Enabled(gate Gate) bool {
	if slices.Contains(gatesAlwaysOn, gate) {
		return true
	}
	if slices.Contains(gatesAlwaysOff, gate) {
		return false
	}
	if enabled, ok := c.FeatureGates[string(gate)]; ok {
		return enabled
	}
	return switchableGates[gate]
}

func knownGates() []Gate {
	return slices.Concat(gatesAlwaysOn, gatesAlwaysOff, foreignGates, slices.Collect(maps.Keys(switchableGates)))
}

func checkGates(c *Config, r *report) {
	known := knownGates()
	for _, name := range slices.Sorted(maps.Keys(c.FeatureGates)) {
		gate, wanted, path := Gate(name), c.FeatureGates[name], "featureGates."+name
		switch {
		case !slices.Contains(known, gate):
			r.warnf("%s: unknown feature gate %q%s", r.origin(path), name, suggestion(gate, known))
		case wanted != c.Enabled(gate):
			r.notActedOn(path)
		}
	}
}
