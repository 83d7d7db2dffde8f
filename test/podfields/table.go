// Package podfields says what a node made of nodekit does with each field of a pod's spec. The
// tests of pod/compat hold the node to that, and those of test/podgen the generator.
package podfields

// Class says what the node does with a field.
type Class string

const (
	// Supported fields are acted on.
	Supported Class = "supported"
	// Refused fields fail the pod, with a message that names them.
	Refused Class = "refused"
	// Elsewhere fields are the scheduler's, a controller's or another system's.
	Elsewhere Class = "not the node's concern"
)

// Row classes fields of one API type. Those of a field's own type are classed
// too, if the field is supported.
type Row struct {
	Types  string // separated by spaces, as are the fields
	Class  Class
	Fields string
	Note   string
}

// Table classes all of v1.PodSpec. docs/compatibility.md is made from it.
var Table = []Row{
	{"PodSpec", Supported, "activeDeadlineSeconds affinity containers dnsConfig dnsPolicy enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os overhead priority priorityClassName readinessGates resourceClaims resources restartPolicy runtimeClassName securityContext serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain terminationGracePeriodSeconds tolerations volumes", ""},
	{"PodSpec", Elsewhere, "automountServiceAccountToken evictionResponders preemptionPolicy schedulerName schedulingGates schedulingGroup serviceAccount topologySpreadConstraints", ""},
	{"Affinity", Supported, "nodeAffinity", ""},
	{"Affinity", Elsewhere, "podAffinity podAntiAffinity", ""},
	{"NodeAffinity", Supported, "requiredDuringSchedulingIgnoredDuringExecution", ""},
	{"NodeAffinity", Elsewhere, "preferredDuringSchedulingIgnoredDuringExecution", ""},
	{"NodeSelector", Supported, "nodeSelectorTerms", ""},
	{"NodeSelectorTerm", Supported, "matchExpressions matchFields", ""},
	{"NodeSelectorRequirement", Supported, "key operator values", ""},
	{"Toleration", Supported, "effect key operator value", ""},
	{"Toleration", Elsewhere, "tolerationSeconds", ""},
	{"HostAlias", Supported, "hostnames ip", ""},
	{"PodDNSConfig", Supported, "nameservers options searches", ""},
	{"PodDNSConfigOption", Supported, "name value", ""},
	{"PodReadinessGate", Supported, "conditionType", ""},
	{"PodOS", Supported, "name", "Any but the node's is refused."},
	{"PodResourceClaim", Supported, "name resourceClaimName resourceClaimTemplateName", ""},
	{"LocalObjectReference", Supported, "name", ""},

	{"Container EphemeralContainer", Supported, "args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports readinessProbe resizePolicy resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce terminationMessagePath terminationMessagePolicy tty volumeDevices volumeMounts workingDir", ""},
	{"EphemeralContainer", Supported, "targetContainerName", ""},
	{"ContainerPort", Supported, "containerPort hostIP hostPort name protocol", ""},
	{"ContainerResizePolicy", Supported, "resourceName restartPolicy", ""},
	{"ContainerRestartRule", Supported, "action exitCodes", ""},
	{"ContainerRestartRuleOnExitCodes", Supported, "operator values", ""},
	{"ResourceRequirements", Supported, "claims limits requests", ""},
	{"ResourceClaim", Supported, "name request", ""},
	{"EnvFromSource", Supported, "configMapRef prefix secretRef", ""},
	{"ConfigMapEnvSource SecretEnvSource", Supported, "name optional", ""},
	{"EnvVar", Supported, "name value valueFrom", ""},
	{"EnvVarSource", Supported, "configMapKeyRef fieldRef fileKeyRef resourceFieldRef secretKeyRef", ""},
	{"FileKeySelector", Supported, "key optional path volumeName", ""},
	{"ConfigMapKeySelector SecretKeySelector", Supported, "key name optional", ""},
	{"ObjectFieldSelector", Supported, "apiVersion fieldPath", ""},
	{"ResourceFieldSelector", Supported, "containerName divisor resource", ""},
	{"Probe", Supported, "exec failureThreshold grpc httpGet initialDelaySeconds periodSeconds successThreshold tcpSocket terminationGracePeriodSeconds timeoutSeconds", ""},
	{"Lifecycle", Supported, "postStart preStop stopSignal", ""},
	{"LifecycleHandler", Supported, "exec httpGet sleep", ""},
	{"LifecycleHandler", Elsewhere, "tcpSocket", "The API keeps it for old manifests. The handler fails, as with the kubelet."},
	{"ExecAction", Supported, "command", ""},
	{"HTTPGetAction", Supported, "host httpHeaders path port protocol scheme", ""},
	{"HTTPHeader", Supported, "name value", ""},
	{"TCPSocketAction", Supported, "host port", ""},
	{"GRPCAction", Supported, "mode port service", ""},
	{"SleepAction", Supported, "seconds", ""},

	{"PodSecurityContext", Supported, "appArmorProfile fsGroup fsGroupChangePolicy runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy seLinuxOptions seccompProfile supplementalGroups supplementalGroupsPolicy sysctls", ""},
	{"SecurityContext", Supported, "allowPrivilegeEscalation appArmorProfile capabilities privileged procMount readOnlyRootFilesystem runAsGroup runAsNonRoot runAsUser seLinuxOptions seccompProfile", ""},
	{"PodSecurityContext SecurityContext", Elsewhere, "windowsOptions", ""},
	{"Capabilities", Supported, "add drop", ""},
	{"SELinuxOptions", Supported, "level role type user", ""},
	{"AppArmorProfile SeccompProfile", Supported, "localhostProfile type", ""},
	{"Sysctl", Supported, "name value", ""},

	{"VolumeMount", Supported, "mountPath mountPropagation name readOnly recursiveReadOnly subPath subPathExpr", ""},
	{"VolumeMount", Supported, "bindMountOptions", "Refused if the runtime lacks CRI's `mount_options`, as containerd 2.4 does."},
	{"Volume", Supported, "configMap csi downwardAPI emptyDir ephemeral hostPath image name nfs persistentVolumeClaim projected secret", "A claim must be bound to a supported kind or a local volume, or the pod waits."},
	{"Volume", Supported, "awsElasticBlockStore azureDisk azureFile cinder gcePersistentDisk portworxVolume vsphereVolume", "By their CSI drivers."},
	{"Volume", Supported, "fc iscsi", "By the host's adapters and open-iscsi."},
	{"VolumeDevice", Supported, "devicePath name", ""},
	{"CSIVolumeSource", Supported, "driver fsType nodePublishSecretRef readOnly volumeAttributes", ""},
	{"NFSVolumeSource", Supported, "path readOnly server", ""},
	{"ISCSIVolumeSource", Supported, "chapAuthDiscovery chapAuthSession fsType initiatorName iqn iscsiInterface lun portals readOnly secretRef targetPortal", ""},
	{"FCVolumeSource", Supported, "fsType lun readOnly targetWWNs wwids", ""},
	{"AWSElasticBlockStoreVolumeSource", Supported, "fsType partition readOnly volumeID", ""},
	{"AzureDiskVolumeSource", Supported, "cachingMode diskName diskURI fsType kind readOnly", ""},
	{"AzureFileVolumeSource", Supported, "readOnly secretName shareName", ""},
	{"CinderVolumeSource", Supported, "fsType readOnly secretRef volumeID", ""},
	{"GCEPersistentDiskVolumeSource", Supported, "fsType partition pdName readOnly", ""},
	{"PortworxVolumeSource", Supported, "fsType readOnly volumeID", ""},
	{"VsphereVirtualDiskVolumeSource", Supported, "fsType storagePolicyID storagePolicyName volumePath", ""},
	{"Volume", Refused, "cephfs flexVolume flocker gitRepo glusterfs photonPersistentDisk quobyte rbd scaleIO storageos", "Only if a container mounts it."},
	{"HostPathVolumeSource", Supported, "path type", ""},
	{"EmptyDirVolumeSource", Supported, "medium mode sizeLimit", ""},
	{"ImageVolumeSource", Supported, "pullPolicy reference", ""},
	{"PersistentVolumeClaimVolumeSource", Supported, "claimName readOnly", ""},
	{"EphemeralVolumeSource", Elsewhere, "volumeClaimTemplate", ""},
	{"ConfigMapVolumeSource", Supported, "defaultMode defaultUser items name optional", ""},
	{"SecretVolumeSource", Supported, "defaultMode defaultUser items optional secretName", ""},
	{"KeyToPath", Supported, "key mode path user", ""},
	{"DownwardAPIVolumeSource", Supported, "defaultMode defaultUser items", ""},
	{"DownwardAPIVolumeFile", Supported, "fieldRef mode path resourceFieldRef user", ""},
	{"ProjectedVolumeSource", Supported, "defaultMode defaultUser sources", ""},
	{"VolumeProjection", Supported, "clusterTrustBundle configMap downwardAPI podCertificate secret serviceAccountToken", ""},
	{"ClusterTrustBundleProjection", Supported, "labelSelector name optional path signerName user", ""},
	{"PodCertificateProjection", Supported, "certificateChainPath credentialBundlePath keyPath keyType maxExpirationSeconds signerName user userAnnotations", ""},
	{"ConfigMapProjection SecretProjection", Supported, "items name optional", ""},
	{"DownwardAPIProjection", Supported, "items", ""},
	{"ServiceAccountTokenProjection", Supported, "audience expirationSeconds path user", ""},
}
