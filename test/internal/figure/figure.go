// Package figure turns a benchmark's rounds into the cells of its table.
package figure

import (
	"fmt"
	"slices"
	"time"
)

// Series has the values of each measure, in the order of the rounds.
type Series[Measure comparable] map[Measure][]float64

// Add appends a round.
func (s Series[Measure]) Add(round map[Measure]float64) {
	for m, value := range round {
		s[m] = append(s[m], value)
	}
}

// Ratios compares within each round, because a shared machine's speed drifts from one to the next.
func Ratios(values, bases []float64) (each []float64) {
	if len(values) != len(bases) {
		return nil
	}
	for round, base := range bases {
		if base > 0 {
			each = append(each, values[round]/base)
		}
	}
	return each
}

// Cell shows the median of the values, or nothing if there are none.
func Cell(format string, values []float64) string {
	if len(values) == 0 {
		return ""
	}
	return fmt.Sprintf(format, Median(values))
}

// Bar shows the most that the ratios' median may be, and whether it is more. Zero is no bar.
func Bar(format string, bar float64, ratios []float64) string {
	switch {
	case bar == 0:
		return ""
	case len(ratios) > 0 && Median(ratios) > bar:
		return fmt.Sprintf(format, bar) + ", missed"
	default:
		return fmt.Sprintf(format, bar)
	}
}

// Median needs at least one sample.
func Median[T time.Duration | float64](samples []T) T {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
