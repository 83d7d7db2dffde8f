package source

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/trouble"
)

// Troubles returns what is wrong with the API server's list of pods, and with the manifests.
func (s *Source) Troubles() []nodekit.Trouble {
	return slices.Concat(trouble.Of(&s.apiTrouble), s.fileProblems.list(), s.manifestProblems.list())
}

// Waits returns a wait if the API server should have the pod or its mirror, and is not known to.
func (s *Source) Waits(uid types.UID) []nodekit.Wait {
	snapshot := s.store.Get(uid)
	if s.opts.Client == nil || snapshot == nil || snapshot.Removed || snapshot.APICopy != nil {
		return nil
	}
	if snapshot.Recalled() {
		return []nodekit.Wait{{For: "the API server to say whether it still wants the pod"}}
	}
	wait := nodekit.Wait{For: "the API server to have its mirror pod"}
	s.mirrors.mu.Lock()
	defer s.mirrors.mu.Unlock()
	if slot := s.mirrors.slots[nameOf(snapshot.Pod)]; slot != nil && slot.lastFailure != "" {
		wait.Err = errors.New(slot.lastFailure)
		wait.NextTry = slot.retryAt
	}
	return []nodekit.Wait{wait}
}

// problemLog logs a problem in the first round that meets it, and not while it lasts.
type problemLog struct {
	mu sync.Mutex
	// current and last have the problems of this round and, until it ends, of the one before.
	// Their keys are their errors.
	current, last map[string]nodekit.Trouble
}

func (l *problemLog) beginRound() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.current, l.last = nil, l.current
}

func (l *problemLog) endRound() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.last = nil
}

// report logs a problem if it is new, and says whether it was.
func (l *problemLog) report(log logr.Logger, err error, message string) bool {
	l.mu.Lock()
	if l.current == nil {
		l.current = map[string]nodekit.Trouble{}
	}
	known := cmp.Or(l.current[err.Error()].Since, l.last[err.Error()].Since)
	l.current[err.Error()] = nodekit.Trouble{What: message, Since: cmp.Or(known, time.Now()), Err: err}
	l.mu.Unlock()

	if known.IsZero() {
		log.Error(err, message)
	}
	return known.IsZero()
}

func (l *problemLog) list() (troubles []nodekit.Trouble) {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := map[string]nodekit.Trouble{}
	maps.Copy(all, l.last)
	maps.Copy(all, l.current)
	for _, key := range slices.Sorted(maps.Keys(all)) {
		troubles = append(troubles, all[key])
	}
	return troubles
}
