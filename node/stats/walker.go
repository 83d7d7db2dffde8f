package stats

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/internal/background"
)

// fewFiles is how many files of one directory tree a summary looks at while its client waits.
const fewFiles = 100

// longWalk is how long a walk in the background keeps the next one waiting.
const longWalk = time.Minute

var errNotYetWalked = errors.New("no walk of the directory has ended")

// A walker measures directories for the summary, in a time that does not grow with their
// size. One with few files is walked on the spot. For a larger one the answer is what its
// last walk found, and if that is old, the question starts another in the background.
type walker struct {
	period time.Duration
	walk   func(ctx context.Context, dir string, limit int) (_ *statsapi.FsStats, visited int, _ error)
	report func(source string, took time.Duration)
	// hung has the walks on the spot that were not waited for.
	hung background.Stragglers

	mu    sync.Mutex
	large map[podDirectory]*largeDirectory
	// queue has the directories that are due. While there are any, one goroutine is walking the first.
	queue []podDirectory
}

// A podDirectory belongs to one life of a pod, since a static pod's paths can come back.
type podDirectory struct {
	life uint64
	path string
}

type largeDirectory struct {
	// ctx ends when the directory is forgotten.
	ctx    context.Context
	forget context.CancelFunc

	queued bool
	// stats and err are the result of the last walk, which ended at walked.
	stats  *statsapi.FsStats
	err    error
	walked time.Time
}

func newWalker(period time.Duration, report func(source string, took time.Duration)) *walker {
	return &walker{period: period, walk: walkDirectory, report: report, large: map[podDirectory]*largeDirectory{}}
}

// measure is like [directoryUsage], but may fail with errNotYetWalked.
func (w *walker) measure(ctx context.Context, dir podDirectory) (*statsapi.FsStats, error) {
	w.mu.Lock()
	isLarge := w.large[dir] != nil
	w.mu.Unlock()
	if isLarge {
		return w.lastWalk(dir)
	}
	stats, err := background.Within(&w.hung, dir.path, diskTimeout, func() (*statsapi.FsStats, error) {
		stats, _, err := w.timedWalk(ctx, dir.path, fewFiles)
		return stats, err
	})
	switch {
	case errors.Is(err, background.ErrNoAnswer):
		return nil, errNotYetWalked
	case errors.Is(err, errTooManyFiles):
		return w.lastWalk(dir)
	default:
		return stats, err
	}
}

func (w *walker) timedWalk(ctx context.Context, dir string, limit int) (_ *statsapi.FsStats, visited int, _ error) {
	began := time.Now()
	stats, visited, err := w.walk(ctx, dir, limit)
	if err == nil {
		w.report("du", time.Since(began))
	}
	return stats, visited, err
}

// lastWalk returns what is known of a large directory, and queues a walk if one is due.
func (w *walker) lastWalk(dir podDirectory) (*statsapi.FsStats, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	d := w.large[dir]
	if d == nil {
		d = &largeDirectory{err: errNotYetWalked}
		d.ctx, d.forget = context.WithCancel(context.Background())
		w.large[dir] = d
	}
	if !d.queued && time.Since(d.walked) >= w.period {
		d.queued = true
		if w.queue = append(w.queue, dir); len(w.queue) == 1 {
			go w.drain()
		}
	}
	if d.stats == nil {
		return nil, d.err
	}
	return new(*d.stats), d.err
}

// drain walks one directory at a time, so as not to take the disks from the pods. But it
// passes a walk that takes long, since that one may never end.
func (w *walker) drain() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for ; len(w.queue) > 0; w.queue = w.queue[1:] {
		dir := w.queue[0]
		d := w.large[dir]
		if d == nil {
			continue
		}
		w.mu.Unlock()
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			w.refresh(dir, d)
		}()
		select {
		case <-ended:
		case <-time.After(longWalk):
		}
		w.mu.Lock()
	}
}

// refresh walks a large directory in full.
func (w *walker) refresh(dir podDirectory, d *largeDirectory) {
	stats, visited, err := w.timedWalk(d.ctx, dir.path, math.MaxInt)
	w.mu.Lock()
	defer w.mu.Unlock()
	d.stats, d.err, d.walked, d.queued = stats, err, time.Now(), false
	if visited <= fewFiles {
		w.drop(dir)
	}
}

// keepOnly forgets the directories of pods' lives other than these, and ends their walks.
func (w *walker) keepOnly(lives map[uint64]bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for dir := range w.large {
		if !lives[dir.life] {
			w.drop(dir)
		}
	}
}

// drop needs the lock.
func (w *walker) drop(dir podDirectory) {
	if d := w.large[dir]; d != nil {
		d.forget()
		delete(w.large, dir)
	}
}
