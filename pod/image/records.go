package image

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/internal/background"
)

// pullRecords knows how each image came to the node, and whose credentials have
// worked for it. It answers from memory, and keeps a copy in files.
//
// At every instant, an image that a pod's credentials brought is covered by a
// [pullIntent] or by a [pullRecord], in memory and on disk. What neither covers is
// preloaded.
type pullRecords struct {
	client Runtime
	files  recordFiles
	// forgetful is set if an earlier run may have pulled private images, and left no files.
	forgetful bool
	// untidy tells run that there is something to save or to settle.
	untidy chan struct{}

	// The locks are taken in this order. listing holds a token from the start of a
	// list of images until the list has been taken in. disk is held while files are
	// read or written, and mu never is.
	listing chan struct{}
	disk    sync.Mutex
	loaded  atomic.Bool

	mu      sync.Mutex
	records map[fileName]*pullRecord
	intents map[fileName]*pullIntent
	// preloaded has, by image ID, the repositories in which an image was preloaded
	// before a pull came to cover it.
	preloaded map[string][]string
	pullCount uint64
	unsaved   unsavedChanges
}

// unsavedChanges is where the files lag behind memory.
type unsavedChanges struct {
	preloaded    bool
	records      sets.Set[fileName]
	endedIntents sets.Set[fileName]
}

func noChanges() unsavedChanges {
	return unsavedChanges{records: sets.New[fileName](), endedIntents: sets.New[fileName]()}
}

func newPullRecords(client Runtime, opts Options) *pullRecords {
	hasPodCredentials := opts.Secrets != nil || opts.ServiceAccounts != nil
	return &pullRecords{
		client:    client,
		files:     recordFiles{rootDir: opts.RootDir},
		forgetful: opts.RootDir == "" && hasPodCredentials,
		untidy:    make(chan struct{}, 1),
		listing:   make(chan struct{}, 1),
		unsaved:   noChanges(),
	}
}

// load reads the files, unless it has already. That waits for the first use, since
// another agent may own the root directory until then.
func (s *pullRecords) load(ctx context.Context) error {
	if s.loaded.Load() {
		return nil
	}
	s.disk.Lock()
	defer s.disk.Unlock()
	if s.loaded.Load() {
		return nil
	}
	log := logr.FromContextOrDiscard(ctx)
	records, recordsErr := s.files.readRecords(log)
	intents, intentsErr := s.files.readIntents(log)
	preloaded, preloadedErr := s.files.readPreloaded(log)
	if err := errors.Join(recordsErr, intentsErr, preloadedErr); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.records, s.intents, s.preloaded = records, intents, preloaded
	s.loaded.Store(true)
	return nil
}

// pullsOf returns a copy of an image's recorded pulls.
func (s *pullRecords) pullsOf(id string) []recordedPull {
	s.mu.Lock()
	defer s.mu.Unlock()
	if record := s.records[fileNameOf(id)]; record != nil {
		return slices.Clone(record.pulls)
	}
	return nil
}

// isPreloaded reports whether something other than a pod's pull put the image in
// the repository.
func (s *pullRecords) isPreloaded(image localImage, repository string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.isPreloadedLocked(image, repository)
}

func (s *pullRecords) isPreloadedLocked(image localImage, repository string) bool {
	if slices.Contains(s.preloaded[image.id], repository) {
		return true
	}
	if !image.isIn(repository) || s.records[fileNameOf(image.id)].covers(image, repository) {
		return false
	}
	if s.forgetful && image.hasDigestIn(repository) {
		return false
	}
	for _, intent := range s.intents {
		if intent.covers(image, repository) {
			return false
		}
	}
	return true
}

// addPull records that an owner's credentials have pulled an image. It returns
// once that is on disk, or has been left for run to try again.
func (s *pullRecords) addPull(ctx context.Context, image localImage, n name, o owner) {
	if err := s.load(ctx); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Failed to read the image pull records", "image", n.written)
		return
	}
	s.mu.Lock()
	record := s.recordOf(image)
	s.pullCount++
	record.lastPull = s.pullCount
	changed := record.pullOf(n).add(o)
	if changed {
		s.markChanged(record)
	}
	s.mu.Unlock()
	if changed {
		s.saveOrRetry(ctx)
	}
}

// recordOf returns an image's record, ready for a pull to be added. The caller holds s.mu.
func (s *pullRecords) recordOf(image localImage) *pullRecord {
	file := fileNameOf(image.id)
	record := s.records[file]
	if record == nil {
		record = &pullRecord{imageID: image.id}
		s.records[file] = record
		return record
	}
	if len(record.pulls) == 0 {
		// The record covers every repository, and must go on doing so once it names one.
		record.imageID = image.id
		for _, repository := range image.repositories {
			if n, err := parseName(repository); err == nil {
				record.pullOf(n)
			}
		}
	}
	return record
}

// addMatch adds a Secret that matches a recorded one, so that it still does after
// its next rotation. No pod waits for that to be saved: to lose it costs a pull.
func (s *pullRecords) addMatch(id string, n name, secret pullSecret) {
	s.mu.Lock()
	defer s.mu.Unlock()
	record := s.records[fileNameOf(id)]
	if record == nil {
		return
	}
	pull := record.pullOf(n)
	if len(pull.credentials.KubernetesSecrets) < maxMatchedSecrets && pull.add(owner{Secret: secret}) {
		s.markChanged(record)
		background.Notify(s.untidy)
	}
}

// markChanged has the next save write a record. The caller holds s.mu.
func (s *pullRecords) markChanged(record *pullRecord) {
	record.updated = time.Now()
	s.unsaved.records.Insert(fileNameOf(record.imageID))
}

// saveOrRetry saves, or else leaves that to run. Memory has the truth meanwhile,
// and after a crash the intents that are still on disk keep the images private.
func (s *pullRecords) saveOrRetry(ctx context.Context) {
	if err := s.save(); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Failed to save the image pull records")
		background.Notify(s.untidy)
	}
}

// save brings the files up to date. What it fails to write stays unsaved.
func (s *pullRecords) save() error {
	s.disk.Lock()
	defer s.disk.Unlock()
	s.mu.Lock()
	changes := s.unsaved
	s.unsaved = noChanges()
	var preloaded map[string][]string
	if changes.preloaded {
		preloaded = maps.Clone(s.preloaded)
	}
	records := map[fileName]pullRecord{}
	for file := range changes.records {
		if record := s.records[file]; record != nil {
			records[file] = pullRecord{imageID: record.imageID, pulls: slices.Clone(record.pulls), updated: record.updated}
		}
	}
	s.mu.Unlock()

	var err error
	if changes.preloaded {
		err = s.files.writePreloaded(preloaded)
	}
	for file := range changes.records {
		if record, exists := records[file]; exists {
			err = errors.Join(err, s.files.writeRecord(record))
		} else {
			err = errors.Join(err, s.files.remove(recordsDir, file))
		}
	}
	// An intent may go only when the record that takes over from it is on disk.
	if err == nil {
		for file := range changes.endedIntents {
			err = errors.Join(err, s.files.remove(intentsDir, file))
		}
	}
	if err == nil {
		return nil
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.unsaved = unsavedChanges{
		preloaded:    s.unsaved.preloaded || changes.preloaded,
		records:      s.unsaved.records.Union(changes.records),
		endedIntents: s.unsaved.endedIntents.Union(changes.endedIntents),
	}
	return err
}

// run settles interrupted pulls, and saves what no pod waits for, until ctx ends.
func (s *pullRecords) run(ctx context.Context) {
	for {
		var again <-chan time.Time
		err := s.tidy(ctx)
		if err != nil && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Failed to update the image pull records")
		}
		if err != nil || s.hasInterruptedPulls() {
			again = time.After(settleTime)
		}
		select {
		case <-s.untidy:
		case <-again:
		case <-ctx.Done():
			s.saveOrRetry(ctx)
			return
		}
	}
}

func (s *pullRecords) tidy(ctx context.Context) error {
	if err := s.load(ctx); err != nil {
		return err
	}
	var err error
	if s.hasInterruptedPulls() {
		err = s.reconcile(ctx, nil)
	}
	return errors.Join(err, s.save())
}
