package source

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

// burstTime lets one scan serve the several notifications of one save.
const burstTime = 20 * time.Millisecond

// A new release often takes the place of the old in several steps.
const (
	// directoryGrace is how long the manifests' directory may be missing before its pods stop.
	directoryGrace = 20 * time.Second
	// fillingGrace is how long a directory that has replaced another may lack a manifest.
	fillingGrace = 5 * time.Second
)

// fileSource follows the manifest files. One goroutine uses it.
type fileSource struct {
	pods     *staticPods
	path     string
	watcher  *watcher
	problems *problemLog
	// tried is closed once the files' pods are in the store, or the files have proved unlistable.
	tried     chan struct{}
	markTried func()

	// firstListed is zero until the files, or their saved copies, have been read.
	firstListed time.Time
	// missingSince is zero while the directory exists.
	missingSince time.Time
	// replacedAt is when another directory was last found in its place.
	replacedAt time.Time
	// awaitsDirectory means that the last scan left the files unread for either reason.
	awaitsDirectory bool
}

func newFileSource(pods *staticPods, problems *problemLog) *fileSource {
	s := &fileSource{pods: pods, path: pods.opts.ManifestPath, problems: problems, tried: make(chan struct{})}
	s.markTried = sync.OnceFunc(func() { close(s.tried) })
	return s
}

func (s *fileSource) run(ctx context.Context) {
	s.watcher = newWatcher(s.pods.log, s.path)
	defer s.watcher.close()
	timer := time.NewTimer(0)
	defer timer.Stop()
	var due time.Time
	scanWithin := func(d time.Duration) {
		if at := time.Now().Add(d); due.IsZero() || at.Before(due) {
			due = at
			timer.Reset(d)
		}
	}
	for {
		select {
		case <-ctx.Done():
			return
		case notice := <-s.watcher.events:
			if s.watcher.note(notice) {
				scanWithin(burstTime)
			}
		case err := <-s.watcher.errors:
			s.pods.log.V(2).Info("File notifications were lost", "err", err)
			scanWithin(burstTime)
		case <-timer.C:
			due = time.Time{}
			scanWithin(s.pods.opts.RescanInterval)
			if again := s.sync(ctx); again > 0 {
				scanWithin(again)
			}
		}
	}
}

// sync reads the files and publishes their pods. It returns how soon to do so again, or 0.
func (s *fileSource) sync(ctx context.Context) time.Duration {
	s.pods.mu.Lock()
	defer s.pods.mu.Unlock()
	s.problems.beginRound()
	defer s.problems.endRound()
	if s.pods.progress[nodekit.SourceFile] != sourceSynced {
		return s.start(ctx, time.Now())
	}
	again, listed := s.tryScan(time.Now())
	if !listed {
		return 0
	}
	return s.publish(ctx, again)
}

// start is sync until the files have synced. It holds the pods back while a file is
// unsettled, because a saved copy must not start a pod whose file has changed or gone since.
func (s *fileSource) start(ctx context.Context, now time.Time) time.Duration {
	again, listed := s.tryScan(now)
	if !listed && len(s.pods.tracker.files) == 0 {
		s.markTried() // There are no saved copies to stand in for the files.
		return 0
	}
	if s.awaitsDirectory {
		return again
	}
	fill(&s.firstListed, now)
	patience := settleTime
	if s.pods.tracker.awaitsRest() {
		patience = partSettleTime
	}
	// A file with no saved copy may describe a pod that another agent has left running.
	if s.pods.opts.Takeover != nil && s.pods.tracker.awaitsFirstContent() {
		patience = partSettleTime
	}
	if wait := s.firstListed.Add(patience).Sub(now); again > 0 && wait > 0 {
		return min(again, wait)
	}
	return s.publish(ctx, again)
}

// publish puts the files' pods in the store. It returns again, or less if it must be retried.
func (s *fileSource) publish(ctx context.Context, again time.Duration) time.Duration {
	if !s.pods.publish(ctx, nodekit.SourceFile, s.putBack()) {
		return sooner(again, takeoverRetry)
	}
	maps.DeleteFunc(s.watcher.left, func(path string, _ bool) bool {
		f := s.pods.tracker.files[path]
		return f == nil || f.settled
	})
	s.pods.markSynced(nodekit.SourceFile)
	s.markTried()
	return again
}

// putBack returns the files that were taken away and are back unchanged, which restarts
// their pods. One that is back with a change was only updated, as git and tar do it.
func (s *fileSource) putBack() sets.Set[*origin] {
	files := sets.New[*origin]()
	for path := range s.watcher.left {
		if f := s.pods.tracker.files[path]; f != nil && f.isAsPublished() {
			files.Insert(f)
		}
	}
	return files
}

// tryScan is scan, but reports the error. Not knowing the files is not the same as there being none.
func (s *fileSource) tryScan(now time.Time) (again time.Duration, listed bool) {
	again, err := s.scan(now)
	if err != nil {
		s.problems.report(s.pods.log, err, "Can't list the static pod manifests; their pods stay as they are")
	}
	return again, err == nil
}

// scan reads the files, and returns how soon to do so again, or 0.
func (s *fileSource) scan(now time.Time) (time.Duration, error) {
	paths, err := listFiles(s.path, s.pods.tracker.isManifest)
	if err != nil {
		return 0, err
	}
	grew, err := s.watcher.cover(paths)
	if err != nil {
		s.problems.report(s.pods.log, err, "Can't watch the static pod manifests; changes will be noticed late")
	}
	if grew {
		// A file may have come between the listing and the watch.
		if paths, err = listFiles(s.path, s.pods.tracker.isManifest); err != nil {
			return 0, err
		}
	}
	if s.watcher.takeReplacement() {
		s.replacedAt = now
	}
	wait := max(s.awaitDirectory(now), s.awaitFiles(now, paths))
	s.awaitsDirectory = wait > 0
	if s.awaitsDirectory {
		return min(wait, settleTime), nil
	}
	return s.pods.tracker.scan(now, paths, readManifest), nil
}

// awaitFiles returns for how much longer a new directory may lack the old one's manifests.
func (s *fileSource) awaitFiles(now time.Time, paths []string) time.Duration {
	if sets.New(paths...).IsSuperset(sets.KeySet(s.pods.tracker.files)) {
		return 0
	}
	return s.replacedAt.Add(fillingGrace).Sub(now)
}

// awaitDirectory returns for how much longer the absence of the directory is ignored.
func (s *fileSource) awaitDirectory(now time.Time) time.Duration {
	root := s.path
	wasDirectory := len(s.pods.tracker.files) > 0 && s.pods.tracker.files[root] == nil
	if _, err := os.Stat(root); !wasDirectory || !errors.Is(err, fs.ErrNotExist) {
		s.missingSince = time.Time{}
		return 0
	}
	fill(&s.missingSince, now)
	return s.missingSince.Add(directoryGrace).Sub(now)
}
