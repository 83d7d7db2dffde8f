package volume

import (
	"os"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/podspec"
)

// noID is the user or group that chown leaves alone.
const noID = fsgroup.None

// setsOwners reports whether files get the owners that a pod asks for. Without mounts
// or root, its processes can only be the agent's own user's.
func (m *Manager) setsOwners() bool { return !m.opts.NoMounts || os.Geteuid() == 0 }

// commonUser is the user that all of a pod's containers are told to run as, or noID.
func commonUser(pod *v1.Pod) int {
	podUser, common := int64(noID), int64(noID)
	if pod.Spec.SecurityContext != nil {
		podUser = ptr.Deref(pod.Spec.SecurityContext.RunAsUser, noID)
	}
	for c := range podspec.All(pod) {
		if c.Kind == podspec.Ephemeral {
			continue
		}
		user := podUser
		if c.SecurityContext != nil {
			user = ptr.Deref(c.SecurityContext.RunAsUser, podUser)
		}
		differs := common != noID && user != common
		if user == noID || differs {
			return noID
		}
		common = user
	}
	return int(common)
}
