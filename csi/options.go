package csi

import (
	"context"
	"net"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	storagev1 "k8s.io/client-go/kubernetes/typed/storage/v1"

	"github.com/nodekit/nodekit"
)

// CoreClient is the part of client-go's CoreV1Interface that a [Manager] uses.
type CoreClient interface {
	corev1.PersistentVolumeClaimsGetter
	corev1.PersistentVolumesGetter
	corev1.SecretsGetter
}

// StorageClient is the part of client-go's StorageV1Interface that a [Manager] uses.
type StorageClient interface {
	storagev1.CSIDriversGetter
	storagev1.CSINodesGetter
	storagev1.VolumeAttachmentsGetter
}

// Node is the writer of the Node object, which must apply [Manager.AmendNode] to all that it
// writes. The Heartbeat of package node/heartbeat is one, and has each method's contract.
type Node interface {
	Node() *v1.Node
	Wake()
	Await(ctx context.Context, condition func(*v1.Node) bool) error
}

// Tokens provides service-account tokens. The Manager of package pod/token is one.
type Tokens interface {
	Issue(ctx context.Context, pod *v1.Pod, request *v1.ServiceAccountTokenProjection) (authenticationv1.TokenRequestStatus, error)
}

// Options configure a [Manager]. The zero value works.
type Options struct {
	// RootDir is the agent's directory. The default is /var/lib/kubelet.
	RootDir string
	// RefreshPeriod is how often claims are checked for growth, and volumes are published
	// again if their driver asks for that. The default is a minute.
	RefreshPeriod time.Duration
	// SELinuxMountAll mounts all volumes with their pods' SELinux context, as under the
	// kubelet's gate SELinuxMount. Otherwise only ReadWriteOncePod volumes are.
	SELinuxMountAll bool
	// VolumeHealth has drivers asked for the health of their volumes and backends once in a
	// RefreshPeriod, as under the kubelet's gate CSIVolumeHealth.
	VolumeHealth bool

	// Tokens is needed for drivers that ask for pods' tokens.
	Tokens Tokens
	// Recorder is told of failures that no call is waiting for, of expansions and of ill health.
	Recorder nodekit.EventRecorder
	// Observer sees every call to a driver, and each stage of a volume's set-up and tear-down.
	Observer nodekit.Observer
	// Wake is called for a pod that was given an error, once trying again would succeed,
	// and when the health of a pod's volume has changed. It must not block.
	Wake func(pod types.UID)
	// EndPod fails a pod whose volume exceeds the node's limit of attachments, so that it
	// can be replaced elsewhere. Without it, the pod waits.
	EndPod func(ctx context.Context, pod types.UID, why nodekit.Termination) error
	// Pod returns a pod of the node, or nil. It helps when a vol_data.json is damaged.
	Pod func(uid types.UID) *v1.Pod
	// Synced is closed once the node knows all its pods. Until then, no volume that an
	// earlier agent staged is unstaged. Nil counts as closed.
	Synced <-chan struct{}

	// Dial connects to drivers in place of [net.Dialer].
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}
