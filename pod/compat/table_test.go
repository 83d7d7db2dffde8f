package compat_test

// class says what a node made of nodekit does with a field.
type class string

const (
	supported class = "supported"
	// refused fields fail the pod, with a message that names them.
	refused class = "refused"
	// elsewhere fields are the scheduler's, a controller's or another system's.
	elsewhere class = "not the node's concern"
)

// row classes fields of one API type. Those of a field's own type are classed
// too, if the field is supported.
type row struct {
	types  string // separated by spaces, as are the fields
	class  class
	fields string
	note   string
}

// table classes all of v1.PodSpec. docs/compatibility.md is made from it.
var table = []row{
	{"PodSpec", supported, "activeDeadlineSeconds affinity containers dnsConfig dnsPolicy enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os overhead priority priorityClassName readinessGates resourceClaims resources restartPolicy runtimeClassName securityContext serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain terminationGracePeriodSeconds tolerations volumes", ""},
	{"PodSpec", elsewhere, "automountServiceAccountToken evictionResponders preemptionPolicy schedulerName schedulingGates schedulingGroup serviceAccount topologySpreadConstraints", ""},
	{"Affinity", supported, "nodeAffinity", ""},
	{"Affinity", elsewhere, "podAffinity podAntiAffinity", ""},
	{"NodeAffinity", supported, "requiredDuringSchedulingIgnoredDuringExecution", ""},
	{"NodeAffinity", elsewhere, "preferredDuringSchedulingIgnoredDuringExecution", ""},
	{"NodeSelector", supported, "nodeSelectorTerms", ""},
	{"NodeSelectorTerm", supported, "matchExpressions matchFields", ""},
	{"NodeSelectorRequirement", supported, "key operator values", ""},
	{"Toleration", supported, "effect key operator value", ""},
	{"Toleration", elsewhere, "tolerationSeconds", ""},
	{"HostAlias", supported, "hostnames ip", ""},
	{"PodDNSConfig", supported, "nameservers options searches", ""},
	{"PodDNSConfigOption", supported, "name value", ""},
	{"PodReadinessGate", supported, "conditionType", ""},
	{"PodOS", supported, "name", "Any but the node's is refused."},
	{"PodResourceClaim", supported, "name resourceClaimName resourceClaimTemplateName", ""},
	{"LocalObjectReference", supported, "name", ""},

	{"Container EphemeralContainer", supported, "args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports readinessProbe resizePolicy resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce terminationMessagePath terminationMessagePolicy tty volumeDevices volumeMounts workingDir", ""},
	{"EphemeralContainer", supported, "targetContainerName", ""},
	{"ContainerPort", supported, "containerPort hostIP hostPort name protocol", ""},
	{"ContainerResizePolicy", supported, "resourceName restartPolicy", ""},
	{"ContainerRestartRule", supported, "action exitCodes", ""},
	{"ContainerRestartRuleOnExitCodes", supported, "operator values", ""},
	{"ResourceRequirements", supported, "claims limits requests", ""},
	{"ResourceClaim", supported, "name request", ""},
	{"EnvFromSource", supported, "configMapRef prefix secretRef", ""},
	{"ConfigMapEnvSource SecretEnvSource", supported, "name optional", ""},
	{"EnvVar", supported, "name value valueFrom", ""},
	{"EnvVarSource", supported, "configMapKeyRef fieldRef fileKeyRef resourceFieldRef secretKeyRef", ""},
	{"FileKeySelector", supported, "key optional path volumeName", ""},
	{"ConfigMapKeySelector SecretKeySelector", supported, "key name optional", ""},
	{"ObjectFieldSelector", supported, "apiVersion fieldPath", ""},
	{"ResourceFieldSelector", supported, "containerName divisor resource", ""},
	{"Probe", supported, "exec failureThreshold grpc httpGet initialDelaySeconds periodSeconds successThreshold tcpSocket terminationGracePeriodSeconds timeoutSeconds", ""},
	{"Lifecycle", supported, "postStart preStop stopSignal", ""},
	{"LifecycleHandler", supported, "exec httpGet sleep", ""},
	{"LifecycleHandler", elsewhere, "tcpSocket", "The API keeps it for old manifests. The handler fails, as with the kubelet."},
	{"ExecAction", supported, "command", ""},
	{"HTTPGetAction", supported, "host httpHeaders path port protocol scheme", ""},
	{"HTTPHeader", supported, "name value", ""},
	{"TCPSocketAction", supported, "host port", ""},
	{"GRPCAction", supported, "mode port service", ""},
	{"SleepAction", supported, "seconds", ""},

	{"PodSecurityContext", supported, "appArmorProfile fsGroup fsGroupChangePolicy runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy seLinuxOptions seccompProfile supplementalGroups supplementalGroupsPolicy sysctls", ""},
	{"SecurityContext", supported, "allowPrivilegeEscalation appArmorProfile capabilities privileged procMount readOnlyRootFilesystem runAsGroup runAsNonRoot runAsUser seLinuxOptions seccompProfile", ""},
	{"PodSecurityContext SecurityContext", elsewhere, "windowsOptions", ""},
	{"Capabilities", supported, "add drop", ""},
	{"SELinuxOptions", supported, "level role type user", ""},
	{"AppArmorProfile SeccompProfile", supported, "localhostProfile type", ""},
	{"Sysctl", supported, "name value", ""},

	{"VolumeMount", supported, "mountPath mountPropagation name readOnly recursiveReadOnly subPath subPathExpr", ""},
	{"VolumeMount", supported, "bindMountOptions", "Refused if the runtime lacks CRI's `mount_options`, as containerd 2.4 does."},
	{"Volume", supported, "configMap csi downwardAPI emptyDir ephemeral hostPath image name nfs persistentVolumeClaim projected secret", "A claim must be bound to a supported kind or a local volume, or the pod waits."},
	{"Volume", supported, "awsElasticBlockStore azureDisk azureFile cinder gcePersistentDisk portworxVolume vsphereVolume", "By their CSI drivers."},
	{"VolumeDevice", supported, "devicePath name", ""},
	{"CSIVolumeSource", supported, "driver fsType nodePublishSecretRef readOnly volumeAttributes", ""},
	{"NFSVolumeSource", supported, "path readOnly server", ""},
	{"AWSElasticBlockStoreVolumeSource", supported, "fsType partition readOnly volumeID", ""},
	{"AzureDiskVolumeSource", supported, "cachingMode diskName diskURI fsType kind readOnly", ""},
	{"AzureFileVolumeSource", supported, "readOnly secretName shareName", ""},
	{"CinderVolumeSource", supported, "fsType readOnly secretRef volumeID", ""},
	{"GCEPersistentDiskVolumeSource", supported, "fsType partition pdName readOnly", ""},
	{"PortworxVolumeSource", supported, "fsType readOnly volumeID", ""},
	{"VsphereVirtualDiskVolumeSource", supported, "fsType storagePolicyID storagePolicyName volumePath", ""},
	{"Volume", refused, "cephfs fc flexVolume flocker gitRepo glusterfs iscsi photonPersistentDisk quobyte rbd scaleIO storageos", "Only if a container mounts it."},
	{"HostPathVolumeSource", supported, "path type", ""},
	{"EmptyDirVolumeSource", supported, "medium mode sizeLimit", ""},
	{"ImageVolumeSource", supported, "pullPolicy reference", ""},
	{"PersistentVolumeClaimVolumeSource", supported, "claimName readOnly", ""},
	{"EphemeralVolumeSource", elsewhere, "volumeClaimTemplate", ""},
	{"ConfigMapVolumeSource", supported, "defaultMode defaultUser items name optional", ""},
	{"SecretVolumeSource", supported, "defaultMode defaultUser items optional secretName", ""},
	{"KeyToPath", supported, "key mode path user", ""},
	{"DownwardAPIVolumeSource", supported, "defaultMode defaultUser items", ""},
	{"DownwardAPIVolumeFile", supported, "fieldRef mode path resourceFieldRef user", ""},
	{"ProjectedVolumeSource", supported, "defaultMode defaultUser sources", ""},
	{"VolumeProjection", supported, "clusterTrustBundle configMap downwardAPI podCertificate secret serviceAccountToken", ""},
	{"ClusterTrustBundleProjection", supported, "labelSelector name optional path signerName user", ""},
	{"PodCertificateProjection", supported, "certificateChainPath credentialBundlePath keyPath keyType maxExpirationSeconds signerName user userAnnotations", ""},
	{"ConfigMapProjection SecretProjection", supported, "items name optional", ""},
	{"DownwardAPIProjection", supported, "items", ""},
	{"ServiceAccountTokenProjection", supported, "audience expirationSeconds path user", ""},
}
