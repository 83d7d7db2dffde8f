package tracing

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

const (
	// quietTime is how long a pod has no operation before its spell of work is over.
	quietTime = 5 * time.Second
	// maxSpell divides the work on a pod that is never quiet for so long.
	maxSpell = 5 * time.Minute
)

// A spell is a run of operations on one pod, which make one trace. A pod's worker has no
// call that encloses its steps, and a trace of its whole life could last for months.
type spell struct {
	uid   types.UID
	root  trace.Span
	began time.Time
	// underWay counts the operations that have not ended. While there are none, quiet is
	// the timer that ends the spell.
	underWay int
	lastEnd  time.Time
	quiet    *time.Timer
}

// spells has the spell of each pod that is being worked on.
type spells struct {
	tracer trace.Tracer

	mu    sync.Mutex
	byPod map[types.UID]*spell
}

func (s *spells) init(tracer trace.Tracer) {
	s.tracer = tracer
	s.byPod = map[types.UID]*spell{}
}

// enter counts an operation into the pod's spell, which it begins if there is none.
func (s *spells) enter(pod nodekit.PodRef) *spell {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.byPod[pod.UID]; last != nil && last.underWay == 0 && time.Since(last.began) >= maxSpell {
		s.end(last)
	}
	current := s.byPod[pod.UID]
	if current == nil {
		// The name is that of the kubelet's span for the same work.
		_, root := s.tracer.Start(context.Background(), "syncPod", trace.WithAttributes(attributesOf(nodekit.Operation{Pod: pod})...))
		current = &spell{uid: pod.UID, root: root, began: time.Now()}
		s.byPod[pod.UID] = current
	}
	current.underWay++
	if current.quiet != nil {
		current.quiet.Stop()
	}
	return current
}

// leave counts an operation out.
func (s *spells) leave(current *spell) {
	s.mu.Lock()
	defer s.mu.Unlock()
	current.underWay--
	current.lastEnd = time.Now()
	if current.underWay == 0 {
		current.quiet = time.AfterFunc(quietTime, func() { s.endIfQuiet(current) })
	}
}

// endIfQuiet looks again, because an operation may have begun as the timer fired.
func (s *spells) endIfQuiet(current *spell) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if current.underWay == 0 && s.byPod[current.uid] == current {
		s.end(current)
	}
}

func (s *spells) endAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, current := range s.byPod {
		s.end(current)
	}
}

// end leaves the quiet time out of the root span. The caller holds the lock.
func (s *spells) end(current *spell) {
	delete(s.byPod, current.uid)
	if current.underWay > 0 {
		current.root.End()
		return
	}
	current.quiet.Stop()
	current.root.End(trace.WithTimestamp(current.lastEnd))
}
