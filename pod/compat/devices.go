package compat

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// KubeletDeviceCheckpoint is where a kubelet records its device plugins, whatever
// its root directory.
const KubeletDeviceCheckpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"

// devicePlugins is what a kubelet's checkpoint says of them.
type devicePlugins struct {
	resources sets.Set[v1.ResourceName]
	// doubt, if the checkpoint can't be read, ends each refusal with the cause.
	doubt string
}

// readDevicePlugins never fails: a kubelet's damaged file must not take the node down.
func readDevicePlugins(path string) devicePlugins {
	var checkpoint struct {
		Data struct {
			RegisteredDevices map[v1.ResourceName][]string
			// Pods keep the devices of a plugin that is no longer registered.
			PodDeviceEntries []struct{ ResourceName v1.ResourceName }
		}
	}
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &checkpoint)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return devicePlugins{doubt: fmt.Sprintf(", and can't tell from %s whether the resource needs one (%v)", path, err)}
	}
	resources := sets.KeySet(checkpoint.Data.RegisteredDevices)
	for _, entry := range checkpoint.Data.PodDeviceEntries {
		resources.Insert(entry.ResourceName)
	}
	return devicePlugins{resources: resources}
}

// DevicePluginResources returns, sorted, the resources that a kubelet's checkpoint says
// came from device plugins. A [Guard] refuses pods that ask for them, so the Node should
// offer none; see heartbeat.Options.Unavailable. A missing or damaged file names none.
func DevicePluginResources(checkpoint string) []v1.ResourceName {
	plugins := readDevicePlugins(checkpoint)
	return slices.DeleteFunc(sets.List(plugins.resources), func(name v1.ResourceName) bool { return !plugins.provide(name) })
}

// provide reports whether a resource is, or may be, a plugin's.
func (p devicePlugins) provide(name v1.ResourceName) bool {
	extended := strings.Contains(string(name), "/")
	return extended && (p.doubt != "" || p.resources.Has(name))
}

// claimedFor reports whether the scheduler has met a container's request with a resource claim.
func claimedFor(pod *v1.Pod, container string, name v1.ResourceName) bool {
	claim := pod.Status.ExtendedResourceClaimStatus
	return claim != nil && slices.ContainsFunc(claim.RequestMappings, func(m v1.ContainerExtendedResourceRequest) bool {
		return m.ContainerName == container && m.ResourceName == string(name)
	})
}
