package offline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
)

const (
	// relistWait bounds how long new pods wait for clients to read again what came from the disk.
	relistWait = time.Minute
	relistPoll = 250 * time.Millisecond
)

var (
	_ nodekit.Preparer          = (*Cache)(nil)
	_ nodekit.SandboxConfigurer = (*Cache)(nil)
	_ nodekit.BeforeStarter     = (*Cache)(nil)
	_ nodekit.Cleaner           = (*Cache)(nil)
)

// HookName implements [nodekit.Hook].
func (*Cache) HookName() string { return "offline" }

// PreparePod holds back a recalled pod whose volume needs attaching.
func (c *Cache) PreparePod(_ context.Context, args nodekit.PodArgs) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[args.Pod.UID]
	if e == nil || !e.isRecalled() {
		return nil
	}
	if volume := c.attachedVolume(e); volume != "" {
		err := fmt.Errorf("volume %q needs attaching, and only the API server knows whether another node has it by now", volume)
		return &nodekit.WaitError{Reason: "FailedMount", Err: err, Quiet: true}
	}
	return nil
}

// ConfigureSandbox holds back a pod that has come with the API server's return, for the moment
// that clients still have saved objects. Those may be old, and lack the Services of its namespace.
func (c *Cache) ConfigureSandbox(_ context.Context, args nodekit.SandboxArgs) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[args.Pod.UID]
	if e == nil || e.recallable {
		return nil
	}
	if !c.syncedAt.IsZero() && time.Since(c.syncedAt) > relistWait {
		return nil
	}
	if !c.replayed.Has(ref{Resource: services}) && !c.replayed.HasAny(e.needs.own.UnsortedList()...) {
		return nil
	}
	err := errors.New("the node has yet to read again the objects that it saved for offline recovery")
	return &nodekit.WaitError{Reason: "FailedCreatePodSandBox", Err: err, RetryAfter: relistPoll, Quiet: true}
}

// BeforeContainerStart saves the pod with all that the container was given. That starts all the
// same after a failure, or after two seconds; see [Cache.Troubles].
func (c *Cache) BeforeContainerStart(ctx context.Context, args nodekit.StartArgs) error {
	var e *entry
	c.change(func() {
		if e = c.entries[args.Pod.UID]; e == nil || e.pod == nil {
			return
		}
		e.addImagesOf(args.Container)
		// The first status waits for this very start.
		if e.status == nil {
			e.status = essenceOfStatus(&e.pod.Status)
			e.status.StartTime = cmp.Or(e.status.StartTime, new(metav1.Now()))
		}
	})
	if e != nil {
		_ = c.flushInTime(ctx, e) // Run tries again.
	}
	return nil
}

// CleanUpPod returns once the file of a pod that has ended is gone.
func (c *Cache) CleanUpPod(ctx context.Context, args nodekit.EndArgs) error {
	var e *entry
	var unwanted bool
	c.change(func() {
		if e = c.entries[args.UID]; e == nil {
			return
		}
		// An orphan may be cleaned up before Run has seen the list that lacks it.
		if e.snapshot == nil && c.hasSynced() {
			e.ended = true
		}
		unwanted = e.isUnwanted()
	})
	if e == nil {
		return nil
	}
	// The file of a pod that comes back stays, and says from now on that its directory has gone.
	if err := c.flushInTime(ctx, e); unwanted {
		return err
	}
	return nil
}

// MaySkipPull reports whether a saved pod lacks the API server, and was started with that image before.
// Give the method to package pod/image, or a pod with the policy Always waits for its registry.
func (c *Cache) MaySkipPull(pod *v1.Pod, image string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[pod.UID]
	return e != nil && c.isCutOff(e) && e.images.Has(image)
}
