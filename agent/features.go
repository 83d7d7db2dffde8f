package agent

import "github.com/nodekit/nodekit/node/heartbeat"

// declareFeatures tells schedulers what the node can do, by the hooks that it has in the end.
//
// ExtendWebSocketsToKubelet is left out on purpose. An API server then goes on translating
// WebSocket streams itself, which works with every runtime.
func (b *Builder) declareFeatures() {
	resizes := b.Config.Enabled("InPlacePodVerticalScaling")
	b.Node.Declare(func(runtime heartbeat.RuntimeStatus) (features []string) {
		declare := func(feature, hook string, possible bool) {
			if possible && b.Hook(hook) != nil {
				features = append(features, feature)
			}
		}
		declare("DRANodeAllocatableResources", ClaimsHook, true)
		declare("DRAOptionalNodeOperations", ClaimsHook, true)
		declare("InPlacePodLevelResourcesVerticalScaling", AllocationHook, resizes)
		declare("InPlacePodVerticalScalingInitContainers", AllocationHook, resizes)
		declare("UserNamespacesHostNetworkSupport", UserNamespacesHook, runtime.UserNamespacesHostNetwork)
		declare("VolumeBindMountOptions", VolumeHook, runtime.MountOptions)
		return features
	})
}
