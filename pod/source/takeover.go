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
// is running, it takes that pod's UID. It is then adopted like any other. The files and the
// URL each count as synced only once both functions have answered for each of their pods.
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

// takeOver must succeed before the pods that a source has at its start are published.
func (s *staticPods) takeOver(ctx context.Context) error {
	if s.opts.Takeover == nil {
		return nil
	}
	for _, o := range s.tracker.all() {
		if s.progress[o.source] != sourceRead {
			continue
		}
		for _, p := range o.granted {
			if s.isPublished(p) {
				continue
			}
			uid, err := s.opts.Takeover.inheritedUID(ctx, p.pod)
			if err != nil {
				return fmt.Errorf("%s: %w", o.name, err)
			}
			if uid != "" {
				s.tracker.inherit(p.hash, uid)
			}
		}
	}
	return nil
}
