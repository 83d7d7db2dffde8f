package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/event"
)

const defaultGCInterval = 5 * time.Minute

// GCPolicy says when unused images are removed. With the zero value, only
// [Manager.ReclaimUnused] removes any.
type GCPolicy struct {
	// Once the image filesystem is HighPercent full, images are removed until it is
	// LowPercent full. A HighPercent of 0 or 100 turns that off.
	HighPercent, LowPercent int
	// MinAge protects an image from when it is first seen.
	MinAge time.Duration
	// MaxAge, if positive, removes an image that was not used for so long, however
	// much room there is.
	MaxAge time.Duration
	// Interval is the time between collections. The default is 5 minutes.
	Interval time.Duration
}

func (p GCPolicy) validate() error {
	switch {
	case p.HighPercent < 0 || p.HighPercent > 100:
		return fmt.Errorf("Options.GC.HighPercent is %d, and must be from 0 to 100", p.HighPercent)
	case p.LowPercent < 0, p.LowPercent > 0 && p.LowPercent >= p.HighPercent:
		return fmt.Errorf("Options.GC.LowPercent is %d, and must be from 0 to below GC.HighPercent, which is %d", p.LowPercent, p.HighPercent)
	case p.MinAge < 0 || p.MaxAge < 0 || p.Interval < 0:
		return errors.New("Options.GC.MinAge, GC.MaxAge and GC.Interval must not be negative")
	default:
		return nil
	}
}

func (p GCPolicy) hasThreshold() bool { return p.HighPercent > 0 && p.HighPercent < 100 }

// collectGarbage applies the GCPolicy. It returns the sum of the removed
// images' sizes, with an error too. Freeing less than the policy asks is an error.
func (m *Manager) collectGarbage(ctx context.Context) (freed uint64, err error) {
	if err := m.beginCollection(ctx); err != nil {
		return 0, err
	}
	defer m.endCollection()
	unused, err := m.listUnused(ctx)
	if err != nil {
		return 0, err
	}
	excess, spaceErr := m.excessBytes(ctx)
	freed, err = m.remove(ctx, unused, excess)
	if freed < excess {
		spaceErr = fmt.Errorf("the image filesystem needs %d bytes freed, and only %d could be", excess, freed)
		event.Node(m.opts.Recorder, m.nodeName).Warningf("FreeDiskSpaceFailed", "Failed to garbage collect enough images: %v", spaceErr)
	}
	return freed, errors.Join(err, spaceErr)
}

// ReclaimUnused removes every image that may be removed, as when the node is short
// of disk. It returns the sum of their sizes, with an error too.
func (m *Manager) ReclaimUnused(ctx context.Context) (freed uint64, err error) {
	if err := m.beginCollection(ctx); err != nil {
		return 0, err
	}
	defer m.endCollection()
	unused, err := m.listUnused(ctx)
	if err != nil {
		return 0, err
	}
	return m.remove(ctx, unused, math.MaxUint64)
}

// Removals counts the images that have been removed, by the cause: "age" or "space".
func (m *Manager) Removals() map[string]uint64 {
	return map[string]uint64{"age": m.removedForAge.Load(), "space": m.removedForSpace.Load()}
}

func (m *Manager) beginCollection(ctx context.Context) error {
	select {
	case m.collecting <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m *Manager) endCollection() { <-m.collecting }

// collectPeriodically runs under any policy, since ReclaimUnused needs the images' ages.
func (m *Manager) collectPeriodically(ctx context.Context) {
	log := logr.FromContextOrDiscard(ctx)
	for failedBefore := false; ; {
		freed, err := m.collectGarbage(ctx)
		if err != nil && ctx.Err() == nil {
			log.Error(err, "Image garbage collection failed", "freedBytes", freed)
			// One failure may only mean that the runtime is starting.
			if failedBefore {
				event.Node(m.opts.Recorder, m.nodeName).Warningf("ImageGCFailed", "%v", err)
			}
		}
		failedBefore = err != nil
		if background.Sleep(ctx, cmp.Or(m.opts.GC.Interval, defaultGCInterval)) != nil {
			return
		}
	}
}

// remove removes the images that are past MaxAge, and others until target bytes
// are freed, and then the records of all that have gone. An image that fails to go
// doesn't stop it.
func (m *Manager) remove(ctx context.Context, unused []unusedImage, target uint64) (freed uint64, err error) {
	maxAge := m.opts.GC.MaxAge
	var expired, rest []unusedImage
	for _, image := range unused {
		if maxAge > 0 && time.Since(cmp.Or(image.lastUsed, image.firstSeen)) > maxAge {
			expired = append(expired, image)
		} else {
			rest = append(rest, image)
		}
	}
	var errs []error
	for i, image := range slices.Concat(expired, rest) {
		enough := i >= len(expired) && freed >= target
		if enough || ctx.Err() != nil {
			break
		}
		removed, err := m.usage.removeIfUnused(image, func() error {
			_, err := m.client.ImageService().RemoveImage(ctx, &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: image.GetId()}})
			return err
		})
		if err != nil {
			errs = append(errs, fmt.Errorf("remove image %s: %w", image.GetId(), err))
		} else if removed {
			freed += image.GetSize()
			if i < len(expired) {
				m.removedForAge.Add(1)
			} else {
				m.removedForSpace.Add(1)
			}
			logr.FromContextOrDiscard(ctx).V(2).Info("Removed unused image", "id", image.GetId(), "tags", image.GetRepoTags(), "bytes", image.GetSize())
		}
	}
	if ctx.Err() != nil {
		return freed, errors.Join(append(errs, ctx.Err())...)
	}
	if err := m.records.prune(ctx); err != nil {
		// The space is free all the same, and the next collection tries again.
		logr.FromContextOrDiscard(ctx).Error(err, "Failed to prune the image pull records")
	}
	return freed, errors.Join(errs...)
}

// excessBytes is how much the thresholds ask to be freed.
func (m *Manager) excessBytes(ctx context.Context) (uint64, error) {
	policy := m.opts.GC
	if !policy.hasThreshold() {
		return 0, nil
	}
	info, err := m.client.ImageService().ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{})
	if err != nil {
		return 0, fmt.Errorf("find the image filesystem: %w", err)
	}
	if len(info.GetImageFilesystems()) == 0 {
		return 0, errors.New("the runtime reports no image filesystem")
	}
	path := info.GetImageFilesystems()[0].GetFsId().GetMountpoint()
	capacity, available, err := m.space(path)
	if err == nil && capacity == 0 {
		err = errors.New("its capacity is 0")
	}
	if err != nil {
		return 0, fmt.Errorf("measure the image filesystem at %s: %w", path, err)
	}
	available = min(available, capacity)
	if 100-int(available*100/capacity) < policy.HighPercent {
		return 0, nil
	}
	return max(capacity*uint64(100-policy.LowPercent)/100, available) - available, nil
}

func filesystemSpace(path string) (capacity, available uint64, err error) {
	var stat syscall.Statfs_t
	if err := syscall.Statfs(path, &stat); err != nil {
		return 0, 0, err
	}
	return stat.Blocks * uint64(stat.Frsize), stat.Bavail * uint64(stat.Frsize), nil
}
