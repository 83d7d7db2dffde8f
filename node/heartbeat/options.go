package heartbeat

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
)

// Runtime is what runs the node's pods. It may also be an [ImageLister] and a
// [PodCIDRSetter]. Calls to it never overlap.
type Runtime interface {
	// Status returns an error if the runtime doesn't answer.
	Status(ctx context.Context) (RuntimeStatus, error)
}

// RuntimeStatus is what a [Runtime] says of itself. The zero value is healthy.
type RuntimeStatus struct {
	// Version is the runtime's name and version, such as "containerd://2.1.0".
	Version string
	// NotReady says why no pod can run, and NetworkNotReady why only those on the
	// host's network can.
	NotReady, NetworkNotReady error
	Handlers                  []v1.NodeRuntimeHandler
	Features                  *v1.NodeFeatures
	// MountOptions and UserNamespacesHostNetwork are CRI's features of those names. The Node
	// shows them only through [Heartbeat.Declare].
	MountOptions, UserNamespacesHostNetwork bool
}

// ImageLister is a [Runtime] that has images, which the scheduler takes into account.
type ImageLister interface {
	// Images returns a list in any order, and gives it away.
	Images(ctx context.Context) ([]v1.ContainerImage, error)
}

// PodCIDRSetter is a [Runtime] that wants the ranges of the node's pod IPs.
type PodCIDRSetter interface {
	// SetPodCIDRs is called when they change, and again until it succeeds.
	SetPodCIDRs(ctx context.Context, cidrs []netip.Prefix) error
}

// Options configure a [Heartbeat]. The zero value works, without an API server.
type Options struct {
	// API says how to reach the API server. The heartbeat has its own rate limit,
	// so other clients can't hold it up.
	API *rest.Config
	// SkipRegistration waits for someone else to create the Node.
	SkipRegistration bool
	// Labels, Taints and ProviderID are given to the Node when it is created.
	Labels     map[string]string
	Taints     []v1.Taint
	ProviderID string
	// ExternalCloudProvider registers the Node as uninitialized, and leaves its
	// addresses to the cloud controller manager.
	ExternalCloudProvider bool

	// NodeIPs are the node's addresses, at most one of each family. The default is
	// the address that the node's name resolves to, if the host has it, or else
	// that of the default route. A lone "::" makes those prefer IPv6.
	NodeIPs []netip.Addr
	// Port is where the agent serves the kubelet API. Zero means nowhere.
	Port int32
	// Version is shown as the kubelet's version.
	Version string
	// PodCIDRs are given to the runtime for as long as the Node has none.
	PodCIDRs []netip.Prefix

	// MaxPods is the capacity for pods. Zero means 110.
	MaxPods int32
	// PodsPerCore, if positive, lowers MaxPods on a host with few CPUs.
	PodsPerCore int32
	// StorageDir is on the file system that is offered as ephemeral storage. It
	// need not exist yet. Empty means that none is offered.
	StorageDir string
	// Capacity is laid over what is measured.
	Capacity v1.ResourceList
	// Reserved returns the part of the capacity that is not allocatable.
	Reserved func(capacity v1.ResourceList) v1.ResourceList
	// Unavailable are resources of which none is allocatable, whatever capacity the
	// Node has, such as those of a former kubelet's device plugins.
	Unavailable []v1.ResourceName
	// MaxImages is how many of the largest images the Node lists. Zero means
	// none, and a negative number all.
	MaxImages int32

	// UpdateInterval is how often a ready node is checked. Zero means 10 seconds.
	UpdateInterval time.Duration
	// ReportInterval is how often an unchanged status is written. Zero means 5 minutes.
	ReportInterval time.Duration
	// LeaseDuration is the life of the lease, which is renewed four times as
	// often. Zero means 40 seconds.
	LeaseDuration time.Duration

	// Healthy returns why the agent can't look after pods, or nil. It must not block.
	Healthy func() error
	// OnChange is called when [Heartbeat.NetworkReady] or [Heartbeat.HostIPs] has a
	// new answer. It must not block, and calls may overlap.
	OnChange func()
	// OnUnreachable is called when a renewal of the lease gets no answer, to close
	// connections that may have died in silence.
	OnUnreachable func()
	// Recorder gets the node's events. Nil drops them.
	Recorder nodekit.EventRecorder
}

func (o *Options) complete() error {
	o.MaxPods = cmp.Or(o.MaxPods, 110)
	o.UpdateInterval = cmp.Or(o.UpdateInterval, 10*time.Second)
	o.ReportInterval = cmp.Or(o.ReportInterval, 5*time.Minute)
	o.LeaseDuration = cmp.Or(o.LeaseDuration, 40*time.Second)
	switch {
	case o.MaxPods < 0:
		return errors.New("MaxPods is negative")
	case o.UpdateInterval < 0 || o.ReportInterval < 0:
		return errors.New("an interval is negative")
	case o.LeaseDuration < time.Second:
		return errors.New("LeaseDuration is below a second")
	case len(o.NodeIPs) > 2, len(o.NodeIPs) == 2 && o.NodeIPs[0].Is4() == o.NodeIPs[1].Is4():
		return errors.New("NodeIPs has two addresses of one family")
	case slices.Contains(o.NodeIPs, netip.Addr{}):
		return errors.New("NodeIPs has an invalid address")
	case slices.Contains(o.PodCIDRs, netip.Prefix{}):
		return errors.New("PodCIDRs has an invalid range")
	}
	return nil
}
