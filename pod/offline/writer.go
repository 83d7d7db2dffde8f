package offline

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

// After a change, the next waits this long, so that others' churn can't keep the disk busy.
const (
	writePause = time.Second
	// A Service is in every file of its namespace.
	listPause = 30 * time.Second
)

// hookWait is how long a pod waits for its file.
const hookWait = 2 * time.Second

var retryBackOff = backoff.Policy{Initial: time.Second, Max: 30 * time.Second}

func (c *Cache) keepWriting(ctx context.Context) {
	repeat(ctx, c.entryChanged, writePause, func() error {
		c.flushTouched(ctx)
		return nil
	})
}

// keepErasing never pauses, and gives up on a pod whose write hangs. A power cut would bring the others back.
func (c *Cache) keepErasing(ctx context.Context) {
	repeat(ctx, c.entryEnded, 0, func() error {
		for _, e := range c.touchedEntries((*entry).isUnwanted) {
			_ = c.flushInTime(ctx, e) // keepRetrying takes over.
		}
		return nil
	})
}

// keepRetrying is a loop of its own, so that one file's back-off delays no other.
func (c *Cache) keepRetrying(ctx context.Context) {
	repeat(ctx, c.flushFailed, writePause, func() error { return c.flushFailing(ctx) })
}

func (c *Cache) spreadListChanges(ctx context.Context) {
	repeat(ctx, c.listChanged, listPause, func() error {
		c.change(c.touchAll)
		return nil
	})
}

// touchAll follows a change that may concern any pod. The caller holds the lock.
func (c *Cache) touchAll() {
	for _, e := range c.entries {
		c.touch(e)
	}
}

// repeat does work after each signal, until it succeeds, and then pauses. It returns when ctx ends.
func repeat(ctx context.Context, signal <-chan struct{}, pause time.Duration, work func() error) {
	for {
		select {
		case <-signal:
		case <-ctx.Done():
			return
		}
		for retries := retryBackOff.Retrier(); work() != nil; {
			if retries.Wait(ctx) != nil {
				return
			}
		}
		if background.Sleep(ctx, pause) != nil {
			return
		}
	}
}

func (c *Cache) touchedEntries(chosen func(*entry) bool) (due []*entry) {
	c.change(func() {
		for e := range c.touched {
			if chosen(e) {
				due = append(due, e)
			}
		}
	})
	return due
}

func (c *Cache) flushTouched(ctx context.Context) {
	for _, e := range c.touchedEntries(func(*entry) bool { return true }) {
		_ = c.flush(ctx, e) // keepRetrying takes over.
	}
}

// flushFailing flushes the entries whose last flush has failed, and returns the first failure.
func (c *Cache) flushFailing(ctx context.Context) (failure error) {
	var due []*entry
	c.change(func() { due = c.failing.UnsortedList() })
	for _, e := range due {
		failure = cmp.Or(failure, c.flush(ctx, e))
	}
	return failure
}

// flushInTime is flush for a caller that must not wait long for a disk or a cipher that hangs.
func (c *Cache) flushInTime(ctx context.Context, e *entry) error {
	_, err := background.Within(&c.slowFlushes, string(e.uid), hookWait, func() (struct{}, error) {
		return struct{}{}, c.flush(ctx, e)
	})
	if errors.Is(err, background.ErrNoAnswer) {
		err = fmt.Errorf("updating %s: %w", c.dir.fileOf(e.uid).Path, err)
		c.change(func() { c.noteFailure(ctx, e, err) })
	}
	return err
}

// flush returns nil once a pod's file shows all that was known at the call.
func (c *Cache) flush(ctx context.Context, e *entry) error {
	e.writing.Lock()
	defer e.writing.Unlock()
	var unwanted bool
	var r *record
	c.change(func() {
		c.touched.Delete(e)
		unwanted = e.isUnwanted()
		// The file of a pod that is not in the store stays as it is, until the API server has spoken.
		if !unwanted && e.snapshot != nil && e.status != nil {
			r = c.recordOf(e)
			c.noticeMissingClaims(e)
		}
	})

	var err error
	if unwanted {
		err = c.erase(e)
	} else if r != nil {
		err = c.write(e, r)
	}
	c.change(func() {
		if err != nil {
			c.noteFailure(ctx, e, err)
		} else {
			c.noteSuccess(e)
		}
	})
	return err
}

func (c *Cache) write(e *entry, r *record) error {
	if r.HasDirectory && !e.hasDirectory {
		e.hasDirectory = c.dir.syncPodDirectory(e.uid) == nil
		r.HasDirectory = e.hasDirectory
	}
	content, err := json.Marshal(r)
	if err != nil {
		return err
	}
	hash := sha256.Sum256(content)
	if hash == e.written {
		return nil
	}
	// A write that fails may have replaced the file all the same.
	e.onDisk, e.written = true, [sha256.Size]byte{}
	if err := c.dir.save(e.uid, content); err != nil {
		return err
	}
	e.written = hash
	return nil
}

func (c *Cache) erase(e *entry) error {
	e.hasDirectory = false
	if !e.onDisk {
		return nil
	}
	e.written = [sha256.Size]byte{}
	if err := c.dir.fileOf(e.uid).Erase(); err != nil {
		return err
	}
	e.onDisk = false
	return nil
}

// noteFailure has a flush tried again. The caller holds the lock.
func (c *Cache) noteFailure(ctx context.Context, e *entry, err error) {
	if len(c.failing) == 0 {
		logr.FromContextOrDiscard(ctx).Error(err, "Can't update what is saved for offline recovery; still trying")
	}
	c.failing.Insert(e)
	c.diskTrouble.Fail("Can't update what is saved for offline recovery", err, time.Time{})
	background.Notify(c.flushFailed)
}

// noteSuccess drops an entry of which nothing is left. The caller holds both locks.
func (c *Cache) noteSuccess(e *entry) {
	if c.failing.Delete(e).Len() == 0 {
		c.diskTrouble.Clear()
	}
	if e.snapshot == nil && !e.onDisk && c.entries[e.uid] == e {
		c.setNeeds(e, needs{})
		delete(c.entries, e.uid)
	}
}
