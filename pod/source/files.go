package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/pod/store"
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

// fileSource keeps the store up to date with the manifests. One goroutine uses it.
type fileSource struct {
	log     logr.Logger
	node    event.Subject
	store   *store.Store
	opts    Options
	tracker *tracker
	watcher *watcher

	// missingSince is zero while the directory exists.
	missingSince time.Time
	// replacedAt is when another directory was last found in its place.
	replacedAt time.Time
	// awaitsDirectory means that the last scan left the files unread for either reason.
	awaitsDirectory bool

	saved     map[string]*manifest    // in the state file, by path
	published map[types.UID]*manifest // in the store
	// Each problem is reported by the first scan that meets it.
	problems, oldProblems map[string]bool
}

func newFileSource(ctx context.Context, store *store.Store, nodeName string, opts Options) (*fileSource, error) {
	s := &fileSource{
		log: logr.FromContextOrDiscard(ctx), node: event.Node(opts.Recorder, nodeName), store: store, opts: opts,
		tracker: newTracker(nodeName), published: map[types.UID]*manifest{},
	}
	copies, err := loadState(s.log, opts.RootDir)
	if err != nil {
		return nil, err
	}
	for _, saved := range copies {
		if err := s.tracker.restore(saved.Path, saved.Content); err != nil {
			s.log.Error(err, "Dropping the saved copy of a manifest", "file", saved.Path)
		}
	}
	s.saved = s.inForce()
	return s, nil
}

// run calls synced once the store has the pods that the files had at the start.
func (s *fileSource) run(ctx context.Context, synced func()) {
	s.watcher = newWatcher(s.log, s.opts.ManifestPath)
	defer s.watcher.close()
	timer := time.NewTimer(0)
	defer timer.Stop()
	var due, firstListed time.Time
	scanWithin := func(d time.Duration) {
		if at := time.Now().Add(d); due.IsZero() || at.Before(due) {
			due = at
			timer.Reset(d)
		}
	}
	for started := false; ; {
		select {
		case <-ctx.Done():
			return
		case notice := <-s.watcher.events:
			if s.watcher.note(notice) {
				scanWithin(burstTime)
			}
		case err := <-s.watcher.errors:
			s.log.V(2).Info("File notifications were lost", "err", err)
			scanWithin(burstTime)
		case <-timer.C:
			due = time.Time{}
			scanWithin(s.opts.RescanInterval)
			s.problems, s.oldProblems = map[string]bool{}, s.problems
			now := time.Now()
			again, err := s.scan(now)
			if err != nil {
				// Not knowing the files is not the same as there being none.
				s.report(err, "Can't list the static pod manifests; their pods stay as they are")
				if started || len(s.saved) == 0 {
					continue
				}
				// The saved copies stand in for the files.
			}
			if again > 0 {
				scanWithin(again)
			}
			// A saved copy must not start a pod whose file has changed or gone since.
			if !started && s.awaitsDirectory {
				continue
			}
			fill(&firstListed, now)
			if wait := firstListed.Add(settleTime).Sub(now); again > 0 && wait > 0 {
				scanWithin(wait)
				continue
			}
			if !started {
				if err := s.takeOver(ctx); err != nil {
					if ctx.Err() == nil {
						s.report(err, "Can't tell whether a static pod may be replaced; will keep trying")
					}
					scanWithin(time.Second)
					continue
				}
			}
			s.publish()
			if !started {
				started = true
				synced()
			}
		}
	}
}

// scan reads the files, and returns how soon to do so again, or 0.
func (s *fileSource) scan(now time.Time) (time.Duration, error) {
	paths, err := listManifests(s.opts.ManifestPath)
	if err != nil {
		return 0, err
	}
	grew, err := s.watcher.cover(paths)
	if err != nil {
		s.report(err, "Can't watch the static pod manifests; changes will be noticed late")
	}
	if grew {
		// A file may have come between the listing and the watch.
		if paths, err = listManifests(s.opts.ManifestPath); err != nil {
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
	return s.tracker.scan(now, paths, readManifest), nil
}

// awaitFiles returns for how much longer a new directory may lack the old one's manifests.
func (s *fileSource) awaitFiles(now time.Time, paths []string) time.Duration {
	if sets.New(paths...).IsSuperset(sets.KeySet(s.tracker.files)) {
		return 0
	}
	return s.replacedAt.Add(fillingGrace).Sub(now)
}

// awaitDirectory returns for how much longer the absence of the directory is ignored.
func (s *fileSource) awaitDirectory(now time.Time) time.Duration {
	root := s.opts.ManifestPath
	wasDirectory := len(s.tracker.files) > 0 && s.tracker.files[root] == nil
	if _, err := os.Stat(root); !wasDirectory || !errors.Is(err, fs.ErrNotExist) {
		s.missingSince = time.Time{}
		return 0
	}
	fill(&s.missingSince, now)
	return s.missingSince.Add(directoryGrace).Sub(now)
}

func (s *fileSource) inForce() map[string]*manifest {
	manifests := map[string]*manifest{}
	for path, f := range s.tracker.files {
		if f.inForce != nil {
			manifests[path] = f.inForce
		}
	}
	return manifests
}

// publish brings the state file, and then the store, in line with the tracker.
func (s *fileSource) publish() {
	manifests := s.inForce()
	if !maps.Equal(manifests, s.saved) {
		if err := saveState(s.opts.RootDir, manifests); err != nil {
			s.report(err, "Can't save the last good static pod manifests")
		} else {
			s.saved = manifests
		}
	}

	keep := map[types.UID]bool{}
	for path, m := range manifests {
		f, old := s.tracker.files[path], s.published[m.pod.UID]
		putBack := f.settled && f.wanted == m && s.watcher.left[path]
		keep[m.pod.UID] = old != nil && old.hash == m.hash && !putBack
	}
	maps.DeleteFunc(s.watcher.left, func(path string, _ bool) bool {
		f := s.tracker.files[path]
		return f == nil || f.settled
	})
	for uid, m := range s.published {
		if !keep[uid] {
			s.log.V(2).Info("Removing a static pod", "pod", nameOf(m.pod), "uid", uid)
			s.store.Remove(uid)
			delete(s.published, uid)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(s.tracker.files)) {
		f := s.tracker.files[path]
		if err := cmp.Or(f.err, f.conflict); err != nil {
			s.refuse(path, err, f.inForce != nil)
		}
		if f.inForce != nil && !keep[f.inForce.pod.UID] {
			s.put(path, f.inForce)
		}
	}
}

// put adds a pod to the store, unless another source has its UID.
func (s *fileSource) put(path string, m *manifest) {
	if holder := s.store.Get(m.pod.UID); holder != nil && holder.Source != nodekit.SourceFile {
		s.refuse(path, fmt.Errorf("metadata.uid: %s is already used by pod %s", m.pod.UID, nameOf(holder.Pod)), false)
		return
	}
	for _, err := range m.ignored {
		s.log.Error(err, "Ignoring part of a static pod manifest", "file", path)
	}
	s.log.V(2).Info("Adding a static pod", "pod", nameOf(m.pod), "uid", m.pod.UID, "file", path)
	s.store.Put(nodekit.SourceFile, m.pod)
	s.published[m.pod.UID] = m
}

func (s *fileSource) refuse(path string, err error, hasPod bool) {
	message := "Refusing a static pod manifest"
	if hasPod {
		message += "; its last good content stays in force"
	}
	if err = fmt.Errorf("%s: %w", path, err); s.report(err, message) {
		s.node.Warningf("InvalidManifest", "%s: %v", message, err)
	}
}

// report logs a problem if it is new, and says whether it was.
func (s *fileSource) report(err error, message string) bool {
	s.problems[err.Error()] = true
	if s.oldProblems[err.Error()] {
		return false
	}
	s.log.Error(err, message)
	return true
}
