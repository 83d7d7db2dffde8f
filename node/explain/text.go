package explain

import (
	"fmt"
	"strings"
	"time"

	"github.com/nodekit/nodekit"
)

// page is a report as text.
type page struct {
	strings.Builder
	now time.Time
}

func (p *page) line(indent int, format string, args ...any) {
	fmt.Fprintf(p, strings.Repeat("  ", indent)+format+"\n", args...)
}

func nodeText(r report) string {
	p := &page{now: r.Time}
	p.line(0, "Node %s has %s and %s, of %d.", r.Node, count(len(r.Troubles), "trouble"), count(len(r.Pods), "stuck pod"), len(r.Pods)+r.OtherPods)
	for _, t := range r.Troubles {
		p.line(0, "")
		p.line(0, "%s.", t.What)
		if !t.Since.IsZero() {
			p.line(1, "since:      %s ago, at %s", duration(p.now.Sub(t.Since)), t.Since.UTC().Format(time.DateTime+" MST"))
		}
		p.attempts(1, t.attempts)
	}
	for _, pod := range r.Pods {
		p.line(0, "")
		p.waits(pod)
	}
	return p.String()
}

func podsText(r report) string {
	p := &page{now: r.Time}
	for i, pod := range r.Pods {
		if i > 0 {
			p.line(0, "")
		}
		p.waits(pod)
		p.timeline(pod)
	}
	return p.String()
}

func (p *page) waits(pod podReport) {
	name := pod.UID
	if pod.Name != "" {
		name = pod.Namespace + "/" + pod.Name
	}
	if len(pod.Waits) == 0 {
		p.line(0, "Pod %s is %s. It waits for nothing.", name, pod.State)
		return
	}
	p.line(0, "Pod %s is %s. It waits for:", name, pod.State)
	for _, w := range pod.Waits {
		waited := duration(p.now.Sub(w.Since))
		if !w.Deadline.IsZero() {
			waited += " of " + duration(w.Deadline.Sub(w.Since))
		}
		p.line(0, "- %s, %s", w.For, waited)
		for _, call := range w.UnderWay {
			p.line(2, "under way:  %s, %s", call.label(), duration(call.took()))
		}
		p.attempts(2, w.attempts)
	}
}

func (p *page) attempts(indent int, a attempts) {
	if a.FailedIn != "" {
		p.line(indent, "failed in:  %s", a.FailedIn)
	}
	if a.LastError != "" {
		p.line(indent, "last error: %s", a.LastError)
	}
	if !a.NextTry.IsZero() {
		p.line(indent, "next try:   in %s", duration(a.NextTry.Sub(p.now)))
	}
}

func (p *page) timeline(pod podReport) {
	if len(pod.Timeline) == 0 {
		return
	}
	p.line(0, "")
	p.line(0, "Timeline of %s, in UTC:", pod.UID)
	if pod.OmittedSteps > 0 {
		p.line(0, "(%s not kept)", count(pod.OmittedSteps, "earlier step"))
	}
	for _, s := range pod.Timeline {
		outcome := s.outcome()
		if s.Tries > 1 {
			outcome += fmt.Sprintf(" %d times", s.Tries)
		}
		if s.Error != "" {
			outcome += ": " + s.Error
		}
		p.line(0, "%s %8s  %s%s", s.Began.UTC().Format(timelineLayout), duration(s.took()), s.label(), outcome)
		p.parts(s)
	}
}

const timelineLayout = "Jan 02 15:04:05.000"

// parts gives a line to each part of a step.
func (p *page) parts(s stepReport) {
	part := func(took string, depth uint8, text string) {
		p.line(0, "%*s %8s  %s%s", len(timelineLayout), "", took, strings.Repeat("  ", int(depth)), text)
	}
	for _, call := range s.Parts {
		part(duration(call.took()), call.Depth, call.label()+call.outcome())
	}
	if len(s.QuickHooks) > 0 {
		part("<1 ms", 1, "hooks "+strings.Join(s.QuickHooks, ", "))
	}
	if s.OmittedParts > 0 {
		part("", 1, fmt.Sprintf("(%s not kept)", count(s.OmittedParts, "more call")))
	}
}

func (s spanReport) label() string {
	switch s.Kind {
	case nodekit.OperationStep:
		return strings.TrimSpace(s.Name + " " + s.Container)
	case nodekit.OperationHook:
		return fmt.Sprintf("hook %s (%s)", s.Hook, s.Name)
	case nodekit.OperationHandler:
		return s.Name + " hook"
	default:
		return strings.TrimSpace(fmt.Sprintf("%s %s %s", s.Kind, s.Name, s.Subject))
	}
}

func (s spanReport) outcome() string {
	switch {
	case s.Running:
		return ", under way"
	case s.Failed:
		return ", failed"
	default:
		return ""
	}
}

func (s spanReport) took() time.Duration { return time.Duration(s.Seconds * float64(time.Second)) }

// duration has two or three digits that matter.
func duration(d time.Duration) string {
	switch d = max(d, 0); {
	case d < time.Millisecond:
		return "<1 ms"
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	case d < 10*time.Second:
		return fmt.Sprintf("%.1f s", d.Seconds())
	case d < 10*time.Minute:
		return fmt.Sprintf("%.0f s", d.Seconds())
	case d < 10*time.Hour:
		return fmt.Sprintf("%.0f min", d.Minutes())
	default:
		return fmt.Sprintf("%.0f h", d.Hours())
	}
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
