package heartbeat

import (
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	controllerAttachesAnnotation = "volumes.kubernetes.io/controller-managed-attach-detach"
	providedIPAnnotation         = "alpha.kubernetes.io/provided-node-ip"
	uninitializedTaint           = "node.cloudprovider.kubernetes.io/uninitialized"
)

// facts are what the agent knows of its node first hand. Their maps and slices
// are replaced, never changed.
type facts struct {
	capacity, reserved v1.ResourceList
	info               v1.NodeSystemInfo
	ips                []netip.Addr
	// pressure is empty where nothing is known yet.
	pressure [len(pressures)]v1.ConditionStatus

	notReady, networkErr error
	// settling holds from the start until the node is ready, or has had its chance.
	settling bool
	// runtime and images are nil until the runtime has told.
	runtime *RuntimeStatus
	images  []v1.ContainerImage
}

// newNode returns a Node with what is set only at registration.
func newNode(name string, opts Options) *v1.Node {
	node := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: maps.Clone(opts.Labels)},
		Spec:       v1.NodeSpec{ProviderID: opts.ProviderID, Taints: slices.Clone(opts.Taints)},
	}
	taint := v1.Taint{Key: uninitializedTaint, Value: "true", Effect: v1.TaintEffectNoSchedule}
	if opts.ExternalCloudProvider && !slices.ContainsFunc(opts.Taints, func(t v1.Taint) bool { return t.MatchTaint(&taint) }) {
		node.Spec.Taints = append(node.Spec.Taints, taint)
	}
	return node
}

// apply sets the parts of node that the agent owns, and leaves the rest. The known
// conditions are the agent's previous ones, for their transition times.
func (f *facts) apply(node *v1.Node, opts Options, known []v1.NodeCondition, now time.Time) {
	applyMetadata(node, opts)
	status := &node.Status
	f.applyResources(status, opts.Unavailable)
	f.applyConditions(status, known, now)

	// A cloud controller manager's addresses are final. Until it has set them, the
	// node names only those that its owner asked for.
	leftToCloud := opts.ExternalCloudProvider && (len(status.Addresses) > 0 || len(opts.NodeIPs) == 0)
	if !leftToCloud && len(f.ips) > 0 {
		status.Addresses = nil
		for _, ip := range f.ips {
			status.Addresses = append(status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip.String()})
		}
		status.Addresses = append(status.Addresses, v1.NodeAddress{Type: v1.NodeHostName, Address: node.Name})
	}
	status.DaemonEndpoints.KubeletEndpoint.Port = opts.Port

	runtimeVersion := status.NodeInfo.ContainerRuntimeVersion
	if f.runtime != nil {
		runtimeVersion, status.RuntimeHandlers, status.Features = f.runtime.Version, f.runtime.Handlers, f.runtime.Features
	}
	status.NodeInfo = f.info
	status.NodeInfo.ContainerRuntimeVersion = runtimeVersion
	if f.images != nil {
		status.Images = f.images
	}
}

func applyMetadata(node *v1.Node, opts Options) {
	meta := &node.ObjectMeta
	for key, value := range map[string]string{
		v1.LabelOSStable: runtime.GOOS, "beta.kubernetes.io/os": runtime.GOOS,
		v1.LabelArchStable: runtime.GOARCH, "beta.kubernetes.io/arch": runtime.GOARCH,
	} {
		metav1.SetMetaDataLabel(meta, key, value)
	}
	// A node's name may be longer than a label can hold.
	if !metav1.HasLabel(*meta, v1.LabelHostname) && len(validation.IsValidLabelValue(node.Name)) == 0 {
		metav1.SetMetaDataLabel(meta, v1.LabelHostname, node.Name)
	}

	metav1.SetMetaDataAnnotation(meta, controllerAttachesAnnotation, "true")
	delete(meta.Annotations, providedIPAnnotation)
	if opts.ExternalCloudProvider && explicit(opts.NodeIPs) {
		var ips []string
		for _, ip := range opts.NodeIPs {
			ips = append(ips, ip.String())
		}
		meta.Annotations[providedIPAnnotation] = strings.Join(ips, ",")
	}
}

// applyResources sets the measured capacity, keeps extended resources, and
// derives allocatable from both.
func (f *facts) applyResources(status *v1.NodeStatus, unavailable []v1.ResourceName) {
	capacity := f.capacity.DeepCopy()
	for name, amount := range status.Capacity {
		if _, own := capacity[name]; !own && !isHugePages(name) && name != v1.ResourceEphemeralStorage {
			capacity[name] = amount
		}
	}
	status.Capacity = capacity

	status.Allocatable = make(v1.ResourceList, len(capacity))
	for name, total := range capacity {
		free := total.DeepCopy()
		free.Sub(f.reserved[name])
		for pages, size := range capacity {
			if name == v1.ResourceMemory && isHugePages(pages) {
				free.Sub(size)
			}
		}
		if free.Sign() < 0 || slices.Contains(unavailable, name) {
			free = *resource.NewQuantity(0, total.Format)
		}
		status.Allocatable[name] = free
	}
}

func isHugePages(name v1.ResourceName) bool {
	return strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}
