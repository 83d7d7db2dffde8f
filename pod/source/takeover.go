package source

import (
	"context"
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Takeover keeps a static pod that an earlier agent ran from being replaced by one that
// can't run. A kubelet derives other UIDs, so its static pods are otherwise recreated.
//
// If a manifest's pod is unsupported when the Source starts, and a static pod of that name
// is running, the manifest takes that pod's UID. The pod is then adopted like any other.
// The files count as synced only once both functions have answered for each manifest.
type Takeover struct {
	// RunningUID returns the UID under which a static pod of this name runs, or "".
	// criruntime.Runtime.RunningStaticUID is such a function.
	RunningUID func(ctx context.Context, name types.NamespacedName) (types.UID, error)
	// Supported returns a [*nodekit.RefusalError] for a pod that the node can never run,
	// and has no effect. compat.Guard.Check is such a function.
	Supported func(ctx context.Context, pod *v1.Pod) error
}

// inheritedUID returns the UID that a pod must take, or "".
func (t *Takeover) inheritedUID(ctx context.Context, pod *v1.Pod) (types.UID, error) {
	uid, err := t.RunningUID(ctx, nameOf(pod))
	if err != nil || uid == "" || uid == pod.UID {
		return "", err
	}
	err = t.Supported(ctx, pod)
	if _, refused := errors.AsType[*nodekit.RefusalError](err); refused {
		return uid, nil
	}
	return "", err
}

// takeOver must succeed before any pod is published.
func (s *fileSource) takeOver(ctx context.Context) error {
	if s.opts.Takeover == nil {
		return nil
	}
	for path, m := range s.inForce() {
		uid, err := s.opts.Takeover.inheritedUID(ctx, m.pod)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		if uid != "" {
			s.tracker.inherit(m.hash, uid)
		}
	}
	return nil
}
