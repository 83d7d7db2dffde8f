package oom

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/statefile"
)

// state is what one watcher leaves for the next.
type state struct {
	// Since is when the node's first watcher started, in whole seconds as in a status.
	Since time.Time `json:"since"`
	// Pods has only those that have had a kill.
	Pods map[types.UID]*tally `json:"pods,omitempty"`
}

func (s *state) isWhole() bool {
	for _, t := range s.Pods {
		if t == nil || slices.Contains(t.Instances, nil) {
			return false
		}
	}
	return !s.Since.IsZero()
}

func (w *Watcher) stateFile() statefile.File[state] {
	return statefile.File[state]{Path: filepath.Join(w.opts.RootDir, "nodekit", "oom.json"), Version: 1}
}

// CheckStart returns the error that its state file would cause in [Watcher.Run]. It changes nothing.
func (w *Watcher) CheckStart(context.Context) error {
	if w.opts.RootDir == "" {
		return nil
	}
	if err := w.stateFile().Check(); errors.Is(err, statefile.ErrNewer) {
		return err
	}
	return nil
}

// load fails only for the file of a later release.
func (w *Watcher) load() error {
	var saved state
	if w.opts.RootDir != "" {
		var err error
		if saved, err = w.stateFile().Load(w.log); errors.Is(err, statefile.ErrNewer) {
			return err
		} else if err != nil {
			w.log.Error(err, "Leaving earlier OOM kills unreported")
		}
	}
	if !saved.isWhole() {
		saved = state{Since: time.Now().Truncate(time.Second)}
		w.isFirst = true
	}
	w.since = saved.Since
	w.unclaimed = saved.Pods
	return nil
}

// save writes the file if it is out of date. A failure risks only a repeated event.
func (w *Watcher) save() {
	if !w.unsaved || w.opts.RootDir == "" {
		return
	}
	w.unsaved = false
	current := state{Since: w.since, Pods: map[types.UID]*tally{}}
	maps.Copy(current.Pods, w.unclaimed)
	for uid, p := range w.pods {
		if !p.isEmpty() {
			current.Pods[uid] = p.tally
		}
	}
	if err := w.stateFile().Save(current); err != nil {
		w.log.Error(err, "Failed to record which OOM kills have been reported")
	}
}
