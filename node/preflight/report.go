package preflight

import (
	"fmt"
	"slices"
	"strings"
)

// An Outcome says how much a finding matters.
type Outcome int

// The outcomes, from the worst. The package guide says what each means.
const (
	WillNotStart Outcome = iota
	BehavesDifferently
	NoEffect
)

// String returns the outcome's heading in a report.
func (o Outcome) String() string {
	switch o {
	case WillNotStart:
		return "Will not start"
	case BehavesDifferently:
		return "Will behave differently"
	case NoEffect:
		return "Has no effect"
	default:
		return fmt.Sprintf("Outcome(%d)", int(o))
	}
}

// A Finding is one thing that an operator should know before starting the agent.
type Finding struct {
	Outcome Outcome
	// Problem names the setting, file or pod, and what is wrong with it.
	Problem string
	// Consequence says in whole sentences what comes of it. It may be empty unless
	// the outcome is [BehavesDifferently].
	Consequence string
}

// A Report is all that was found.
type Report []Finding

// Passed reports whether the agent would start, and behave as expected.
func (r Report) Passed() bool {
	return !slices.ContainsFunc(r, func(f Finding) bool { return f.Outcome != NoEffect })
}

// String lists the findings under their outcomes, from the worst.
func (r Report) String() string {
	sorted := slices.Clone(r)
	slices.SortStableFunc(sorted, func(a, b Finding) int { return int(a.Outcome - b.Outcome) })
	var out strings.Builder
	for i, finding := range sorted {
		if i == 0 || finding.Outcome != sorted[i-1].Outcome {
			fmt.Fprintf(&out, "%s:\n", finding.Outcome)
		}
		// With each line indented, no text of a user's can pass for a heading.
		text := strings.TrimSpace(finding.Problem + "\n" + finding.Consequence)
		fmt.Fprintf(&out, "  - %s\n", strings.ReplaceAll(text, "\n", "\n    "))
	}
	return out.String()
}
