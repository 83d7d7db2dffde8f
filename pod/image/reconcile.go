package image

import (
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// prune drops the records of images that have gone.
func (s *pullRecords) prune(ctx context.Context) error {
	if err := s.load(ctx); err != nil {
		return err
	}
	s.mu.Lock()
	empty := len(s.records) == 0 && len(s.preloaded) == 0
	s.mu.Unlock()
	if empty {
		return nil
	}
	if err := s.reconcile(ctx, nil); err != nil {
		return err
	}
	return s.save()
}

// reconcile brings memory in line with the runtime's images. Unless nil, coming is
// a name that is about to be pulled with a pod's credentials.
func (s *pullRecords) reconcile(ctx context.Context, coming *name) error {
	select {
	case s.listing <- struct{}{}:
		defer func() { <-s.listing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	s.mu.Lock()
	pullsBefore := s.pullCount
	s.mu.Unlock()
	began := time.Now()
	var images []localImage
	for image, err := range s.client.Images(ctx, nil) {
		if err != nil {
			return fmt.Errorf("list images: %w", err)
		}
		images = append(images, newLocalImage(image))
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetAbsent(images, pullsBefore)
	s.settleIntents(images, began)
	if coming != nil {
		s.keepPreloaded(images, *coming)
	}
	return nil
}

// forgetAbsent sees to it that an image that is pulled anew inherits nothing from
// its last time on the node. It spares what was pulled while images were listed.
func (s *pullRecords) forgetAbsent(images []localImage, pullsBefore uint64) {
	present := sets.New[fileName]()
	for _, image := range images {
		present.Insert(fileNameOf(image.id))
	}
	for file, record := range s.records {
		if !present.Has(file) && record.lastPull <= pullsBefore {
			delete(s.records, file)
			s.unsaved.records.Insert(file)
		}
	}
	for id := range s.preloaded {
		if !present.Has(fileNameOf(id)) {
			delete(s.preloaded, id)
			s.unsaved.preloaded = true
		}
	}
}

// settleIntents records what interrupted pulls may have brought, and drops the
// intents of those that can bring no more.
func (s *pullRecords) settleIntents(images []localImage, listed time.Time) {
	for _, intent := range s.intents {
		if !intent.needsSettling() {
			continue
		}
		for _, image := range images {
			for _, repository := range image.repositories {
				s.addUnknownPull(intent, image, repository)
			}
		}
		if intent.firstListed.IsZero() {
			intent.firstListed = time.Now()
		} else if listed.Sub(intent.firstListed) >= settleTime {
			s.dropIntent(intent)
		}
	}
}

// keepPreloaded notes the preloaded images that the intent or the record of a
// coming pull might cover, so that the pull takes them from no pod.
func (s *pullRecords) keepPreloaded(images []localImage, coming name) {
	for _, image := range images {
		for _, repository := range image.repositories {
			atStake := coming.isShort() || repository == coming.repository || repository == noRepository
			noted := s.preloaded[image.id]
			if atStake && !slices.Contains(noted, repository) && s.isPreloadedLocked(image, repository) {
				s.preloaded[image.id] = slices.Concat(noted, []string{repository})
				s.unsaved.preloaded = true
			}
		}
	}
}
