package image

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nodekit/nodekit/internal/background"
)

// settleTime is how long a runtime that answers is given to finish or drop a pull
// whose caller has gone.
const settleTime = 10 * time.Second

// pullIntent stands for the pulls of one name with pods' own credentials. It keeps
// what they bring from passing for preloaded until that is recorded.
type pullIntent struct {
	file fileName
	// name is zero if the file is damaged.
	name name
	// pulls counts those under way.
	pulls int
	// interrupted is set if one ended with no word from the runtime, which may
	// therefore still finish it. firstListed is when images were first listed after that.
	interrupted bool
	firstListed time.Time
}

// covers reports whether a pull of the intent's name may have put the image in
// the repository.
func (i *pullIntent) covers(image localImage, repository string) bool {
	if repository == noRepository {
		return true // containerd adds an image's names one by one.
	}
	if i.name == (name{}) {
		return slices.ContainsFunc(image.spellings(), func(spelling string) bool { return fileNameOf(spelling) == i.file })
	}
	if !i.name.mayMean(repository) {
		return false
	}
	if !image.hasTagIn(repository) {
		return true // The tag may have moved on.
	}
	return slices.ContainsFunc(image.names, func(n name) bool { return n.full == repository+i.name.version() })
}

// beginPull puts an intent on disk. Unless it fails, the caller must call endPull
// or interruptPull.
func (s *pullRecords) beginPull(ctx context.Context, n name) (*pullIntent, error) {
	if err := s.load(ctx); err != nil {
		return nil, fmt.Errorf("read the image pull records: %w", err)
	}
	if intent := s.joinIntent(n); intent != nil {
		return intent, nil
	}
	if err := s.reconcile(ctx, &n); err != nil {
		return nil, err
	}
	s.saveOrRetry(ctx)

	s.disk.Lock()
	defer s.disk.Unlock()
	if intent := s.joinIntent(n); intent != nil {
		return intent, nil
	}
	if err := s.files.writeIntent(n); err != nil {
		return nil, fmt.Errorf("record the intent to pull: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	file := fileNameOf(n.written)
	if s.intents[file] == nil {
		s.intents[file] = &pullIntent{file: file}
	}
	intent := s.intents[file]
	intent.name = n
	intent.pulls++
	s.unsaved.endedIntents.Delete(file)
	return intent, nil
}

// joinIntent returns nil unless a pull of the name is under way.
func (s *pullRecords) joinIntent(n name) *pullIntent {
	s.mu.Lock()
	defer s.mu.Unlock()
	intent := s.intents[fileNameOf(n.written)]
	if intent == nil || intent.pulls == 0 {
		return nil
	}
	intent.pulls++
	return intent
}

// endPull follows a pull whose outcome, if it had any, is recorded.
func (s *pullRecords) endPull(ctx context.Context, intent *pullIntent) {
	s.mu.Lock()
	intent.pulls--
	if intent.interrupted {
		background.Notify(s.untidy)
	} else if intent.pulls == 0 {
		s.dropIntent(intent)
	}
	s.mu.Unlock()
	s.saveOrRetry(ctx)
}

// interruptPull follows a pull whose outcome is unknown. Its intent stays until
// reconcile has settled it.
func (s *pullRecords) interruptPull(intent *pullIntent) {
	s.mu.Lock()
	defer s.mu.Unlock()
	intent.pulls--
	intent.interrupted = true
	intent.firstListed = time.Time{}
	background.Notify(s.untidy)
}

// dropIntent forgets an intent, and has the next save remove its file. The caller holds s.mu.
func (s *pullRecords) dropIntent(intent *pullIntent) {
	delete(s.intents, intent.file)
	s.unsaved.endedIntents.Insert(intent.file)
}

func (i *pullIntent) needsSettling() bool { return i.interrupted && i.pulls == 0 }

func (s *pullRecords) hasInterruptedPulls() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, intent := range s.intents {
		if intent.needsSettling() {
			return true
		}
	}
	return false
}

// addFailedPull records an image that a pull left behind before it failed. One
// without a digest was loaded from an archive, as people do when pulls fail.
func (s *pullRecords) addFailedPull(intent *pullIntent, image localImage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, repository := range image.repositories {
		if image.hasDigestIn(repository) {
			s.addUnknownPull(intent, image, repository)
		}
	}
}

// addUnknownPull records, with no credentials, what only the intent covers. The
// caller holds s.mu.
func (s *pullRecords) addUnknownPull(intent *pullIntent, image localImage, repository string) {
	if !intent.covers(image, repository) || slices.Contains(s.preloaded[image.id], repository) {
		return
	}
	if s.records[fileNameOf(image.id)].covers(image, repository) {
		return
	}
	record := s.recordOf(image)
	if n, err := parseName(repository); err == nil {
		record.pullOf(n)
	}
	s.pullCount++
	record.lastPull = s.pullCount
	s.markChanged(record)
}
