package volume

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
)

// Options configure a [Manager]. A pod that needs one of Objects, Tokens, Certificates,
// Client, Images or CSI is refused if that is nil.
type Options struct {
	// RootDir is the agent's directory. The default is /var/lib/kubelet.
	RootDir string

	Objects      Objects
	Tokens       Tokens
	Certificates Certificates
	Client       Client
	Images       Images
	CSI          CSI
	// Plugins provide further kinds of volume. A key, such as "kubernetes.io/iscsi",
	// names the plugin's directories. Plugins are asked in the order of their keys,
	// and before the built-in kinds.
	Plugins map[string]Plugin

	// Node returns the node as the agent knows it, registered or not. It must not
	// block or return nil. Its allocatable resources bound the size of a tmpfs and
	// stand in for missing limits in the downward API, its labels must match a
	// PersistentVolume's nodeAffinity, and its runtime handlers say whether mounts
	// can be recursively read-only. The default is a Node with none of these.
	Node func() *v1.Node

	// NoMounts makes every volume a plain directory, which needs neither root nor
	// Linux. Secrets and tokens are then on disk, and emptyDirs in memory, NFS and all claims but
	// CSI's are refused. It suits only a runtime that doesn't isolate pods from the host.
	NoMounts bool

	// NFSMounter is a program that mounts nfs volumes, for a host without mount.nfs. Its
	// arguments are "mount" and those of mount(8).
	NFSMounter string

	// BindMountOptions says that the runtime heeds [nodekit.Mount.NoExec] and its like, or
	// refuses the container. Otherwise a pod with bindMountOptions is refused.
	BindMountOptions bool

	// ProjectQuotas gives each emptyDir of a pod with a user namespace a project on its file
	// system, by which package node/stats then measures it. That needs Linux 5.14, and a root
	// directory that is mounted with prjquota.
	ProjectQuotas bool

	// UsagePeriod is how long [Manager.Usage] keeps a volume's figures. The default is a minute.
	UsagePeriod time.Duration
	// OnMeasure, if set, is told how long each of those measurements took that CSI did not
	// make. The source is "block" or "statfs", in the kubelet's words. It must not block.
	OnMeasure func(source string, took time.Duration)

	// Recorder is told of volumes that can't be kept current. It may be nil.
	Recorder nodekit.EventRecorder
}

// Objects reads ConfigMaps and Secrets. The Cache of package pod/objects is one.
type Objects interface {
	// GetConfigMap and GetSecret report a missing object with an error that
	// apierrors.IsNotFound recognises.
	GetConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error)
	GetSecret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	// OnChange adds a function to call when one of a pod's objects has changed.
	OnChange(func(pod types.UID))
}

// Tokens provides service-account tokens. The Manager of package pod/token is one.
type Tokens interface {
	// Token returns the current token for a projection.
	Token(ctx context.Context, pod *v1.Pod, projection *v1.ServiceAccountTokenProjection) (string, error)
	// OnChange adds a function to call when one of a pod's tokens was renewed.
	OnChange(func(pod types.UID))
	// Forget is called when a pod needs its tokens no more.
	Forget(pod types.UID)
}

// Certificates provides clusterTrustBundle and podCertificate sources. The Manager of package
// pod/certs is one, and documents the methods.
type Certificates interface {
	TrustAnchors(ctx context.Context, pod *v1.Pod, projection *v1.ClusterTrustBundleProjection) ([]byte, error)
	Credentials(ctx context.Context, pod *v1.Pod, volume *v1.Volume, index int) (key, chain []byte, err error)
	OnChange(func(pod types.UID))
	// Forget is called when a pod is cleaned up, and for every pod when [Manager.Run] ends.
	Forget(pod types.UID)
}

// Client is the part of client-go's CoreV1Interface that resolves PersistentVolumeClaims.
type Client interface {
	corev1client.PersistentVolumeClaimsGetter
	corev1client.PersistentVolumesGetter
}

// Images provides the images of image volumes. Package pod/image does.
type Images interface {
	// EnsureImage pulls the image if the policy says so. A [*nodekit.WaitError]
	// becomes the state of the container that mounts the volume.
	EnsureImage(ctx context.Context, pod *v1.Pod, source v1.ImageVolumeSource, sandbox *nodekit.SandboxOptions) (nodekit.Image, error)
}
