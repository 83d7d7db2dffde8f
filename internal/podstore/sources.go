package podstore

import (
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

// sources knows how far each source has come in listing its pods.
type sources struct {
	mu        sync.Mutex
	declared  sets.Set[nodekit.PodSource]
	startable sets.Set[nodekit.PodSource]
	synced    sets.Set[nodekit.PodSource]
	// answers has a channel for each question asked. It is closed once the answer is yes.
	answers map[question]chan struct{}
}

// question asks whether a source has reached a milestone.
type question struct {
	milestone milestone
	source    nodekit.PodSource
}

type milestone int

const (
	mayStart milestone = iota
	synced
	mayCleanUp
)

func (s *sources) init(declared []nodekit.PodSource) {
	s.declared = sets.New(declared...)
	s.startable = sets.New[nodekit.PodSource]()
	s.synced = sets.New[nodekit.PodSource]()
	s.answers = map[question]chan struct{}{}
}

func (s *sources) holds(q question) bool {
	reached := s.synced
	if q.milestone == mayStart {
		reached = s.startable
	}
	switch {
	case reached.Has(q.source):
		return true
	case s.declared.Has(q.source):
		return false
	case q.milestone == mayCleanUp && s.declared.Len() == 0:
		// Nobody has said which sources there are, so any pod may yet be put.
		return false
	default:
		return reached.IsSuperset(s.declared)
	}
}

func (s *sources) ask(q question) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.answers[q] == nil {
		s.answers[q] = make(chan struct{})
		s.settle(q)
	}
	return s.answers[q]
}

func (s *sources) change(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
	for q := range s.answers {
		s.settle(q)
	}
}

// settle brings the channel of a question up to date.
func (s *sources) settle(q question) {
	select {
	case <-s.answers[q]:
		if !s.holds(q) {
			delete(s.answers, q) // A source was added.
		}
	default:
		if s.holds(q) {
			close(s.answers[q])
		}
	}
}

// AddSource is documented in pod/store.
func (s *Store) AddSource(source nodekit.PodSource) {
	s.sources.change(func() { s.sources.declared.Insert(source) })
}

// AllowStart is documented in pod/store.
func (s *Store) AllowStart(source nodekit.PodSource) {
	s.sources.change(func() { s.sources.startable.Insert(source) })
}

// MarkSynced is documented in pod/store.
func (s *Store) MarkSynced(source nodekit.PodSource) {
	s.sources.change(func() {
		s.sources.startable.Insert(source)
		s.sources.synced.Insert(source)
	})
}

// MayStart is documented in pod/store.
func (s *Store) MayStart(source nodekit.PodSource) <-chan struct{} {
	return s.sources.ask(question{mayStart, source})
}

// Synced is documented in pod/store.
func (s *Store) Synced(source nodekit.PodSource) <-chan struct{} {
	return s.sources.ask(question{synced, source})
}

// MayCleanUp is documented in pod/store.
func (s *Store) MayCleanUp(source nodekit.PodSource) <-chan struct{} {
	return s.sources.ask(question{mayCleanUp, source})
}

// AllSynced is documented in pod/store.
func (s *Store) AllSynced() <-chan struct{} { return s.Synced("") }
