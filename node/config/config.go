package config

import (
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit/node/eviction"
)

// Config is a node agent's validated configuration.
type Config struct {
	// KubeletConfiguration has its defaults filled in, so a pointer field that
	// has a default is never nil. StaticPodURL and its headers may hold secrets.
	v1beta1.KubeletConfiguration

	// NodeName is --hostname-override, or else the host's name, in lower case.
	NodeName string
	// NodeIPs is --node-ip: nothing, one address, or one of each family. A lone
	// unspecified address ("::") only says which family to prefer.
	NodeIPs []netip.Addr
	// NodeLabels is --node-labels.
	NodeLabels map[string]string
	// ExternalCloudProvider is --cloud-provider=external.
	ExternalCloudProvider bool

	// Kubeconfig is empty for a node that runs without a control plane.
	Kubeconfig string
	// BootstrapKubeconfig holds the credentials that ask for a first certificate.
	BootstrapKubeconfig string
	// RootDir and CertDir are absolute.
	RootDir, CertDir string

	// SandboxImage is --pod-infra-container-image.
	SandboxImage string
	// ImageCredentialProviderConfig and ImageCredentialProviderBinDir are both
	// set or both empty.
	ImageCredentialProviderConfig, ImageCredentialProviderBinDir string
	// RuntimeCgroups is --runtime-cgroups, the cgroup whose usage is shown as the runtime's.
	RuntimeCgroups string
	// MounterPath is --experimental-mounter-path, the program that mounts nfs volumes.
	MounterPath string
	// LockFile is --lock-file, and ExitOnLockContention is --exit-on-lock-contention.
	LockFile             string
	ExitOnLockContention bool
	// KubeletVersion is the version that --version=vX.Y.Z-vendor has the node claim, if any.
	KubeletVersion string

	// Flags has every flag by name, for /flagz. One that sets a field has the field's
	// value, wherever that came from. Secrets are hidden, and so is each flag of the
	// program's own but for switches and durations. It is nil without the gate ComponentFlagz.
	Flags map[string]string

	// The rest is parsed from fields of KubeletConfiguration.

	// SystemReservedResources and KubeReservedResources are systemReserved and
	// kubeReserved, and may hold "pid". If there are ReservedCPUs, their count is
	// the system's CPU reservation and replaces both fields' "cpu".
	SystemReservedResources, KubeReservedResources v1.ResourceList
	// QOSReservedMemory is the percentage of memory in qosReserved, or 0 without its feature gate.
	QOSReservedMemory int
	// ReservedCPUs is reservedSystemCPUs.
	ReservedCPUs cpuset.CPUSet
	// EvictionThresholds are evictionHard and evictionSoft, without those that "0%"
	// or "100%" turns off. If allocatable is enforced on pods, the hard threshold
	// for memory is repeated for allocatableMemory.available.
	EvictionThresholds []eviction.Threshold
	// ContainerLogMaxBytes is containerLogMaxSize.
	ContainerLogMaxBytes int64
	// InitialRestartBackOff and MaxRestartBackOff bound the wait before a crashed
	// container restarts, given crashLoopBackOff and the feature gates.
	InitialRestartBackOff, MaxRestartBackOff time.Duration
	// ParallelImagePulls is how many images may be pulled at once, given
	// serializeImagePulls and maxParallelImagePulls. Zero means any number.
	ParallelImagePulls int
	// ClusterDNSAddrs is clusterDNS.
	ClusterDNSAddrs []netip.Addr
	// PodCIDRs is podCIDR, which may name one range of each family.
	PodCIDRs []netip.Prefix
	// EphemeralStorageDir is RootDir, or empty without localStorageCapacityIsolation.
	EphemeralStorageDir string

	hardLevels                 map[eviction.Signal]eviction.Level
	allocatableIgnoresEviction bool
	vendorGates                map[Gate]bool
}
