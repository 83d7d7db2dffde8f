package explain

import (
	"context"
	"slices"
	"time"

	"github.com/nodekit/nodekit"
)

const (
	maxSteps = 50

	// These are steps of package pod/lifecycle.
	admitStep  = "Admit"
	updateStep = "Update"
	purgeStep  = "Purge"
)

// history is what has been seen of one pod. Explainer.mu guards it, and all within.
type history struct {
	pod       nodekit.PodRef
	firstSeen time.Time
	// inStore is false for an orphan, whose history ends with its last step.
	inStore bool
	// steps are in the order that they began.
	steps        []*step
	omittedSteps int
	// underWay are the operations that have not ended, but for steps, in the order that they began.
	underWay []*span
}

// span is one operation.
type span struct {
	kind                           nodekit.OperationKind
	name, hook, container, subject string
	began                          time.Time
	took                           time.Duration
	// step is the one that it is part of, or is itself. It is nil for work between steps.
	step          *step
	depth         uint8
	ended, failed bool
}

// spanKey is the context key of an explainer's innermost span.
type spanKey struct{ *Explainer }

// historyOf returns a pod's history, which it makes if need be. The caller holds e.mu.
func (e *Explainer) historyOf(pod nodekit.PodRef) *history {
	if e.histories[pod.UID] == nil {
		e.histories[pod.UID] = &history{pod: pod, firstSeen: time.Now()}
	}
	return e.histories[pod.UID]
}

// Begin implements [nodekit.Observer].
func (e *Explainer) Begin(ctx context.Context, op nodekit.Operation) context.Context {
	if op.Pod.UID == "" {
		return ctx
	}
	outer, _ := ctx.Value(spanKey{e}).(*span)
	begun := span{kind: op.Kind, name: op.Name, hook: op.Hook, container: op.Container, subject: op.Subject, began: time.Now()}

	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case op.Kind == nodekit.OperationStep:
		return context.WithValue(ctx, spanKey{e}, e.historyOf(op.Pod).beginStep(begun))
	case outer != nil && outer.ended:
		// The pod has stopped waiting for this work, such as a pull that others share.
		// Its span counts as ended, so that End and its own parts leave no trace either.
		return context.WithValue(ctx, spanKey{e}, &span{ended: true})
	default:
		return context.WithValue(ctx, spanKey{e}, e.historyOf(op.Pod).beginPart(begun, outer))
	}
}

// End implements [nodekit.Observer].
func (e *Explainer) End(ctx context.Context, op nodekit.Operation, result nodekit.OperationResult) {
	if op.Pod.UID == "" {
		return
	}
	s := ctx.Value(spanKey{e}).(*span)
	var message string
	if op.Kind == nodekit.OperationStep {
		// The Secrets are those of this moment. They may have changed when the question comes.
		message = e.errorText(op.Pod.UID, result.Err)
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	if s.ended {
		return
	}
	s.ended = true
	s.took = result.Duration
	s.failed = result.Err != nil
	h := e.histories[op.Pod.UID]
	if h == nil {
		return
	}
	if op.Kind == nodekit.OperationStep {
		h.endStep(s.step, message)
	} else {
		h.endPart(s)
	}
	isPurged := op.Kind == nodekit.OperationStep && op.Name == purgeStep && !s.failed
	isEmpty := len(h.steps) == 0 && len(h.underWay) == 0
	if !h.inStore && (isPurged || isEmpty) {
		delete(e.histories, op.Pod.UID)
	}
}

func (h *history) beginStep(begun span) *span {
	s := &step{span: begun}
	s.step = s
	h.steps = append(h.steps, s)
	return &s.span
}

func (h *history) beginPart(s span, outer *span) *span {
	h.underWay = append(h.underWay, &s)
	if outer == nil {
		return &s
	}
	s.depth = outer.depth + 1
	s.step = outer.step
	if s.step != nil {
		s.step.addPart(&s, outer)
	}
	return &s
}

func (h *history) endPart(s *span) {
	h.underWay = slices.DeleteFunc(h.underWay, func(other *span) bool { return other == s })
	if s.step != nil {
		s.step.endPart(s)
	}
}

func (h *history) endStep(s *step, message string) {
	if !slices.Contains(h.steps, s) {
		return // It belongs to an earlier life of the pod.
	}
	s.err = message
	s.tries = 1
	if last := h.lastEnded(s.name, s.container, s); last != nil && s.repeats(last) {
		s.tries += last.tries
		h.steps = slices.DeleteFunc(h.steps, func(other *step) bool { return other == last })
	}
	if len(h.steps) > maxSteps {
		oldest := slices.IndexFunc(h.steps, func(s *step) bool { return s.ended })
		h.steps = slices.Delete(h.steps, oldest, oldest+1)
		h.omittedSteps++
	}
}

// lastEnded returns the last step of a name and container that has ended, but for one, or nil.
func (h *history) lastEnded(name, container string, except *step) *step {
	for _, s := range slices.Backward(h.steps) {
		if s.ended && s != except && s.name == name && s.container == container {
			return s
		}
	}
	return nil
}

// underWayIn returns the parts that are under way in steps of a name and container.
func (h *history) underWayIn(name, container string) (parts []*span) {
	for _, s := range h.underWay {
		if s.step != nil && !s.step.ended && s.step.name == name && s.step.container == container {
			parts = append(parts, s)
		}
	}
	return parts
}
