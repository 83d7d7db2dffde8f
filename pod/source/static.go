package source

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/pod/store"
)

const (
	// takeoverRetry is how soon a [Takeover] that could not answer is asked again.
	takeoverRetry = time.Second
	// mirrorPatience is how long a [Takeover] waits for the API server. It can't wait for
	// ever, because the change in doubt may be the one that brings that server back.
	mirrorPatience = 15 * time.Second
)

// sourceProgress is how far the files or the URL have come since the agent started.
type sourceProgress int

const (
	// sourceUnread has only saved copies, which may be out of date. None is published.
	sourceUnread sourceProgress = iota
	// sourceRead has its pods published, but an earlier agent may have run others.
	sourceRead
	sourceSynced
)

// staticPods keeps the state file and the store up to date with the manifests in force.
// The files and the URL share it, because a pod's name can belong to only one of them.
type staticPods struct {
	log    logr.Logger
	node   event.Subject
	store  *store.Store
	opts   Options
	synced func(nodekit.PodSource)

	// mu guards the rest. The callers of all methods hold it.
	mu        sync.Mutex
	tracker   *tracker
	progress  map[nodekit.PodSource]sourceProgress
	saved     []savedManifest          // in the state file
	published map[types.UID]*staticPod // in the store
	problems  *problemLog
	// takeoverBegan is zero unless a takeover has to be tried again.
	takeoverBegan time.Time
}

func newStaticPods(ctx context.Context, source *Source) (*staticPods, error) {
	log, opts := logr.FromContextOrDiscard(ctx), source.opts
	s := &staticPods{
		log: log, node: event.Node(opts.Recorder, source.nodeName), store: source.store, opts: opts, synced: source.markSynced,
		tracker:   newTracker(source.nodeName, source.url),
		progress:  map[nodekit.PodSource]sourceProgress{},
		published: map[types.UID]*staticPod{},
		problems:  &source.manifestProblems,
	}
	if opts.RootDir == "" {
		return s, nil
	}
	var err error
	if s.saved, err = stateFile(opts.RootDir).Load(log); err != nil {
		return nil, err
	}
	s.tracker.restoreAll(log, s.saved, opts.ManifestPath != "")
	hadURL := slices.ContainsFunc(s.saved, func(saved savedManifest) bool { return saved.source() == nodekit.SourceHTTP })
	if hadURL && source.url == nil {
		// That source's pods were a former URL's, so they stop even if the API server is away.
		source.markSynced(nodekit.SourceHTTP)
	}
	if opts.ManifestPath == "" && source.url == nil {
		s.save() // Nothing else would drop the copies, which must not come back years later.
	}
	return s, nil
}

// publish brings the state file, and then the store, in line with the tracker after a
// reading of the source. The pods of the given origins restart even if they are the same.
// If it returns false, it did nothing, and should be called again after takeoverRetry.
func (s *staticPods) publish(ctx context.Context, source nodekit.PodSource, restart sets.Set[*origin]) bool {
	s.progress[source] = max(s.progress[source], sourceRead)
	err := s.takeOver(ctx)
	if err == nil {
		err = s.findOutdated(ctx)
	}
	if err != nil {
		if ctx.Err() == nil {
			s.problems.report(s.log, err, "Can't tell whether a static pod may be replaced; will keep trying")
		}
		return false
	}
	s.problems.beginRound()
	defer s.problems.endRound()
	s.save()

	origins := slices.DeleteFunc(s.tracker.all(), func(o *origin) bool { return s.progress[o.source] == sourceUnread })
	keep := sets.New[types.UID]()
	for _, o := range origins {
		for _, p := range o.granted {
			if s.isPublished(p) && !restart.Has(o) {
				keep.Insert(p.pod.UID)
			}
		}
	}
	for uid, p := range s.published {
		if !keep.Has(uid) {
			s.log.V(2).Info("Removing a static pod", "pod", nameOf(p.pod), "uid", uid)
			s.store.Remove(uid)
			delete(s.published, uid)
		}
	}
	for _, o := range origins {
		s.reportProblem(o)
		s.putPods(o)
		o.published = o.inForce
	}
	return true
}

// takeOver must succeed before the pods that a source has at its start are published.
func (s *staticPods) takeOver(ctx context.Context) error {
	for _, source := range []nodekit.PodSource{nodekit.SourceFile, nodekit.SourceHTTP} {
		if s.opts.Takeover == nil || s.progress[source] != sourceRead {
			continue
		}
		fill(&s.takeoverBegan, time.Now())
		a := newAdoption(ctx, s.log, s.tracker, s.opts)
		a.patient = time.Since(s.takeoverBegan) < mirrorPatience
		if err := a.run(ctx, source, s.isPublished); err != nil {
			return err
		}
	}
	s.takeoverBegan = time.Time{}
	return nil
}

// findOutdated looks for sandboxes whose manifests have just changed, and kept their UIDs.
func (s *staticPods) findOutdated(ctx context.Context) error {
	if s.opts.Takeover == nil || s.opts.Takeover.Inspect == nil {
		return nil
	}
	for _, o := range s.tracker.all() {
		for _, p := range o.granted {
			if !p.setsUID() || s.isPublished(p) || s.store.Get(p.ownUID) == nil {
				continue
			}
			started, err := s.opts.Takeover.Inspect(ctx, p.ownUID)
			if err != nil {
				return fmt.Errorf("%s: %w", o.name, err)
			}
			s.tracker.markOutdated(p, started)
		}
	}
	return nil
}

func (s *staticPods) isPublished(p *staticPod) bool {
	old := s.published[p.pod.UID]
	return old != nil && old.hash == p.hash
}

func (s *staticPods) markSynced(source nodekit.PodSource) {
	if s.progress[source] != sourceSynced {
		s.progress[source] = sourceSynced
		s.synced(source)
	}
}

func (s *staticPods) save() {
	state := s.tracker.state()
	if s.opts.RootDir == "" || slices.EqualFunc(state, s.saved, savedManifest.equal) {
		return
	}
	if err := stateFile(s.opts.RootDir).Save(state); err != nil {
		s.problems.report(s.log, err, "Can't save the last good static pod manifests")
		return
	}
	s.saved = state
}

// putPods adds an origin's new pods to the store, but for those whose UIDs another source has.
func (s *staticPods) putPods(o *origin) {
	added := false
	for _, p := range o.granted {
		if s.isPublished(p) {
			continue
		}
		if holder := s.store.Get(p.pod.UID); holder != nil && !holder.Source.Static() {
			s.warn("Refusing a static pod", fmt.Errorf("%s: metadata.uid: %s is already used by pod %s", o.name, p.pod.UID, nameOf(holder.Pod)))
			continue
		}
		s.log.V(2).Info("Adding a static pod", "pod", nameOf(p.pod), "uid", p.pod.UID, "manifest", o.name)
		s.store.Put(o.source, p.pod)
		if p.renew {
			s.store.Renew(p.pod.UID)
			p.renew = false
		}
		s.published[p.pod.UID] = p
		added = true
	}
	if added {
		for _, err := range o.inForce.ignored {
			s.log.Error(err, "Ignoring part of a static pod manifest", "manifest", o.name)
		}
	}
}

func (s *staticPods) reportProblem(o *origin) {
	switch err := o.problem(); {
	case err == nil:
	case len(o.granted) == 0:
		s.warn("Refusing a static pod manifest", err)
	case o.inForce == o.wanted:
		s.warn("Refusing part of a static pod manifest", err)
	default:
		s.warn("Refusing a static pod manifest; its last good content stays in force", err)
	}
}

func (s *staticPods) warn(message string, err error) {
	if s.problems.report(s.log, err, message) {
		s.node.Warningf("InvalidManifest", "%s: %v", message, err)
	}
}
