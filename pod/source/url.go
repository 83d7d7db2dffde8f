package source

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// urlSource follows the manifest at a URL.
type urlSource struct {
	pods *staticPods
	url  *manifestURL
}

// run starts once the files have been tried, so that a pod that is new in both is a file's.
func (s urlSource) run(ctx context.Context, filesTried <-chan struct{}) {
	select {
	case <-filesTried:
	case <-ctx.Done():
		return
	}
	for {
		again := s.poll(ctx)
		if background.Sleep(ctx, sooner(again, s.pods.opts.PollInterval)) != nil {
			return
		}
	}
}

// poll fetches the manifest and publishes its pods. It returns how soon to do so again, or 0.
func (s urlSource) poll(ctx context.Context) time.Duration {
	content, err := s.url.fetch(ctx)
	if ctx.Err() != nil {
		return 0
	}
	s.pods.mu.Lock()
	defer s.pods.mu.Unlock()
	again := s.pods.tracker.readURL(time.Now(), content, err)
	// The saved copy must not start a pod that the URL has dropped since.
	if again > 0 && s.pods.progress[nodekit.SourceHTTP] == sourceUnread {
		return again
	}
	if !s.pods.publish(ctx, nodekit.SourceHTTP, nil) {
		return sooner(again, takeoverRetry)
	}
	if s.pods.progress[nodekit.SourceHTTP] == sourceSynced {
		return again
	}
	if s.knowsItsPods(ctx) {
		s.pods.markSynced(nodekit.SourceHTTP)
	} else {
		s.pods.store.AllowStart(nodekit.SourceHTTP)
	}
	return again
}

// knowsItsPods reports whether the store has every pod of the URL's that must not be
// cleaned up. Much waits until all sources have synced, so a URL that is down holds
// that up only for the sake of a pod that runs, such as one that a kubelet started.
func (s urlSource) knowsItsPods(ctx context.Context) bool {
	answer := s.pods.tracker.url
	if answer.settled && answer.err == nil {
		return true
	}
	if s.pods.opts.RunningUIDs == nil {
		return answer.inForce != nil
	}
	running, err := s.pods.opts.RunningUIDs(ctx, nodekit.SourceHTTP)
	if err != nil {
		s.pods.log.V(2).Info("Can't tell which of the URL's pods run", "err", err)
		return false
	}
	return !slices.ContainsFunc(running, func(uid types.UID) bool { return s.pods.store.Get(uid) == nil })
}
