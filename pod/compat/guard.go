package compat

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

const reasonUnsupported = "Unsupported"

// Options configure a [Guard]. The zero value works.
type Options struct {
	// Vetters are asked about pods that already run. Being hooks, they refuse new
	// pods themselves. Their admission must have no effect, and depend only on the pod
	// and on what the node supports, as in pod/criruntime, pod/env and pod/volume.
	Vetters []nodekit.Admitter
	// ResourceClaims says that another hook prepares pods' resource claims.
	ResourceClaims bool
	// UserNamespaces says that another hook gives pods users of their own.
	UserNamespaces bool
	// DeviceCheckpoint is usually [KubeletDeviceCheckpoint], and need not exist.
	// Pods that ask for the resources named there are refused, for nothing would give
	// a container the devices. If the file is damaged, that goes for every extended
	// resource until it is removed.
	DeviceCheckpoint string
	// Recorder may be nil.
	Recorder nodekit.EventRecorder
}

// Guard is the hook. Put it last, so that the others still look after the tokens
// and volumes of a pod that it holds back. It is safe for concurrent use.
type Guard struct {
	opts    Options
	plugins devicePlugins
}

var (
	_ nodekit.Admitter = (*Guard)(nil)
	_ nodekit.Restorer = (*Guard)(nil)
	_ nodekit.Preparer = (*Guard)(nil)
)

// New reads [Options.DeviceCheckpoint] and returns the hook.
func New(opts Options) (*Guard, error) {
	if slices.Contains(opts.Vetters, nil) {
		return nil, errors.New("compat: one of Options.Vetters is nil")
	}
	return &Guard{opts: opts, plugins: readDevicePlugins(opts.DeviceCheckpoint)}, nil
}

// HookName implements [nodekit.Hook].
func (*Guard) HookName() string { return "compat" }

// AdmitPod refuses a pod that is for another operating system, or sets a field
// that nothing implements. It has no other effect.
func (g *Guard) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	if os := args.Pod.Spec.OS; os != nil && string(os.Name) != runtime.GOOS {
		return &nodekit.RefusalError{Reason: "PodOSNotSupported", Message: fmt.Sprintf("spec.os.name is %s, but this node runs %s", os.Name, runtime.GOOS)}
	}
	return refusal(g.unsupportedFields(args.Pod))
}

// Check returns a [*nodekit.RefusalError] with all that the Guard and its Vetters
// have against a pod, or nil. Any other error means that one could not decide.
func (g *Guard) Check(ctx context.Context, pod *v1.Pod) error {
	var problems []string
	var undecided error
	for _, vetter := range append([]nodekit.Admitter{g}, g.opts.Vetters...) {
		err := vetter.AdmitPod(ctx, nodekit.AdmitArgs{Pod: pod})
		if refused, ok := errors.AsType[*nodekit.RefusalError](err); ok {
			// Two vetters may refuse the same field.
			if !slices.ContainsFunc(problems, func(known string) bool { return strings.Contains(known, refused.Message) }) {
				problems = append(problems, refused.Message)
			}
		} else {
			undecided = errors.Join(undecided, err)
		}
	}
	if len(problems) == 0 {
		return undecided
	}
	return refusal(problems)
}

func refusal(problems []string) error {
	if len(problems) == 0 {
		return nil
	}
	return &nodekit.RefusalError{Reason: reasonUnsupported, Message: strings.Join(problems, "; ")}
}

// RestorePod records an event about a pod that fails [Guard.Check].
func (g *Guard) RestorePod(ctx context.Context, args nodekit.RestoreArgs) {
	if refused, ok := errors.AsType[*nodekit.RefusalError](g.Check(ctx, args.Pod)); ok {
		event.Pod(g.opts.Recorder, args.Pod).Warningf(reasonUnsupported, "The pod is left running, but its containers will not be restarted: %s", refused.Message)
	}
}

// PreparePod fails for such a pod, which keeps its containers as they are.
func (g *Guard) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	err := g.Check(ctx, args.Pod)
	if _, refused := errors.AsType[*nodekit.RefusalError](err); refused {
		return &nodekit.WaitError{Reason: reasonUnsupported, Err: err, RetryAfter: time.Hour, Quiet: true}
	}
	return err
}
