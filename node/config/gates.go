package config

import (
	"fmt"
	"maps"
	"slices"

	"github.com/nodekit/nodekit/node/preflight"
)

// Gate is the name of one of the kubelet's feature gates.
type Gate string

const (
	reduceBackOff      Gate = "ReduceDefaultCrashLoopBackOffDecay"
	qosReserved        Gate = "QOSReserved"
	verifyPulledImages Gate = "KubeletEnsureSecretPulledImages"
	flagz              Gate = "ComponentFlagz"
	allBeta            Gate = "AllBeta"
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
	"KubeletSeparateDiskGC", "PodLogsQuerySplitStreams", "RuntimeClassInImageCriApi",
}

// invisibleGates are those of gatesAlwaysOn that only choose how the kubelet does its work, or
// which settings it accepts. Turning one off has no effect.
var invisibleGates = []Gate{
	"ContextualLogging", "EventedPLEG", "PodAndContainerStatsFromCRI",
	"CPUManagerPolicyAlphaOptions", "CPUManagerPolicyBetaOptions", "CustomCPUCFSQuotaPeriod",
	"LoggingAlphaOptions", "LoggingBetaOptions", "TopologyManagerPolicyAlphaOptions", "TopologyManagerPolicyBetaOptions",
}

// gatesAlwaysOff stand for behaviour that nodekit doesn't have, with what comes of turning one on.
var gatesAlwaysOff = map[Gate]effect{
	"AllAlpha": {preflight.BehavesDifferently, "It switches no gate. Name each that you want."},
	allBeta:    {preflight.BehavesDifferently, "It switches no gate, whether on or off. Name each that you want."},

	"ClientsAllowCBOR":  {preflight.NoEffect, "Requests to the API server are always in protobuf."},
	"ClientsPreferCBOR": {preflight.NoEffect, "Requests to the API server are always in protobuf."},

	"InPlacePodVerticalScalingExclusiveCPUs":   {preflight.BehavesDifferently, "Under the static CPU policy, the resize of a Guaranteed pod is infeasible."},
	"InPlacePodVerticalScalingExclusiveMemory": {preflight.BehavesDifferently, "Under the static memory policy, the resize of a Guaranteed pod is infeasible."},

	"KubeletInUserNamespace": {preflight.NoEffect, "The agent finds out by itself that it is in a user namespace."},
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

// Enabled reports whether the behaviour behind a gate is in effect. For one of
// [Vendor.Gates], or one that nodekit doesn't know, it is what the user set.
func (c *Config) Enabled(gate Gate) bool {
	if byDefault, isVendors := c.vendorGates[gate]; isVendors {
		return c.gateOr(gate, byDefault)
	}
	if slices.Contains(gatesAlwaysOn, gate) {
		return true
	}
	if _, isOff := gatesAlwaysOff[gate]; isOff {
		return false
	}
	return c.gateOr(gate, switchableGates[gate])
}

func (c *Config) gateOr(gate Gate, byDefault bool) bool {
	if enabled, ok := c.FeatureGates[string(gate)]; ok {
		return enabled
	}
	return byDefault
}

func knownGates() []Gate {
	return slices.Concat(gatesAlwaysOn, foreignGates, slices.Collect(maps.Keys(gatesAlwaysOff)), slices.Collect(maps.Keys(switchableGates)))
}

func checkGates(c *Config, r *report) {
	known := slices.AppendSeq(knownGates(), maps.Keys(c.vendorGates))
	for _, name := range slices.Sorted(maps.Keys(c.FeatureGates)) {
		gate, wanted, path := Gate(name), c.FeatureGates[name], "featureGates."+name
		switch {
		case !slices.Contains(known, gate):
			r.warn(preflight.Finding{
				Outcome:     preflight.BehavesDifferently,
				Problem:     fmt.Sprintf("%s: unknown feature gate %q%s", r.origin(path), name, suggestion(gate, known)),
				Consequence: "Whatever it switches in a kubelet that knows it, it switches nothing here.",
			})
		case gate == allBeta: // Most beta gates are on by default, so false means something too.
			r.notActedOn(path, gatesAlwaysOff[gate])
		case wanted == c.Enabled(gate):
		case wanted:
			r.notActedOn(path, gatesAlwaysOff[gate])
		case slices.Contains(invisibleGates, gate):
			r.notActedOn(path, effect{outcome: preflight.NoEffect})
		default:
			r.notActedOn(path, effect{preflight.BehavesDifferently, "The feature stays on."})
		}
	}
}
