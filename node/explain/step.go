package explain

import (
	"slices"
	"time"

	"github.com/nodekit/nodekit"
)

const (
	// maxParts is how many a step keeps of those that have ended.
	maxParts = 64
	// quickTime is how long a part that succeeds must take to be kept.
	quickTime = time.Millisecond
)

// step is a step with its parts: hooks, calls of the runtime and the like.
type step struct {
	span
	// parts are a tree: each is followed by its own, which have a greater depth.
	parts        []*span
	omittedParts int
	// quickHooks are the names of the many hooks that had nothing to do.
	quickHooks []string
	// err has no secrets, and failedIn is the first of the step's own calls that failed.
	err      string
	failedIn *span
	// tries counts the steps that this one stands for, as [step.repeats] has it.
	tries int
}

// repeats reports whether a step takes the place of the last of its kind. Retries and
// a pod's changes are without number, and must not crowd out its start.
func (s *step) repeats(last *step) bool {
	if s.failed {
		return last.failed && last.err == s.err
	}
	return s.name == updateStep && !last.failed
}

// addPart puts a part after the earlier ones of its outer span. That need not be the end,
// because some run side by side, as a pod's volumes do.
func (s *step) addPart(part, outer *span) {
	at := slices.Index(s.parts, outer) + 1
	for at < len(s.parts) && s.parts[at].depth > outer.depth {
		at++
	}
	s.parts = slices.Insert(s.parts, at, part)
}

// endPart keeps a part only if it may tell where the time went, or what failed.
func (s *step) endPart(part *span) {
	if part.failed && part.depth == 1 && s.failedIn == nil {
		s.failedIn = part
	}
	at := slices.Index(s.parts, part)
	if !part.failed && part.took < quickTime && s.isLeaf(at) {
		s.parts = slices.Delete(s.parts, at, at+1)
		if part.kind == nodekit.OperationHook && !slices.Contains(s.quickHooks, part.hook) {
			s.quickHooks = append(s.quickHooks, part.hook)
		}
		return
	}
	if len(s.parts) > maxParts {
		s.omitDullest()
	}
}

// isLeaf reports whether the part at an index has none of its own.
func (s *step) isLeaf(at int) bool {
	return at+1 == len(s.parts) || s.parts[at+1].depth <= s.parts[at].depth
}

// omitDullest drops the quickest leaf that has ended. It drops a failure only if there is no other.
func (s *step) omitDullest() {
	const none = -1
	dullest := none
	for at, part := range s.parts {
		if !part.ended || !s.isLeaf(at) {
			continue
		}
		if dullest == none || isDuller(part, s.parts[dullest]) {
			dullest = at
		}
	}
	if dullest != none {
		s.parts = slices.Delete(s.parts, dullest, dullest+1)
		s.omittedParts++
	}
}

func isDuller(a, b *span) bool {
	if a.failed != b.failed {
		return b.failed
	}
	return a.took < b.took
}
