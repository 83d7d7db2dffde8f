package main

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
)

// series has a contender's values of each measure, in the order of the rounds.
type series map[measure][]float64

func (s series) add(round results) {
	for m, value := range round {
		s[m] = append(s[m], value)
	}
}

func printTable(out io.Writer, floor, kubelet, agent series) error {
	table := tabwriter.NewWriter(out, 0, 0, 1, ' ', tabwriter.Debug)
	fmt.Fprintln(table, "\t Measure\t Unit\t kubelet\t nodeagent\t × kubelet\t Bar\t Floor\t × floor\t")
	for _, m := range rows {
		if len(agent[m]) == 0 {
			continue
		}
		toKubelet, toFloor := ratios(agent[m], kubelet[m]), ratios(agent[m], floor[m])
		fmt.Fprintf(table, "\t %s\t %s\t %s\t %s\t %s\t %s\t %s\t %s\t\n", m.name, m.unit,
			cell("%.1f", kubelet[m]), cell("%.1f", agent[m]), cell("%.2f", toKubelet), barCell(m, toKubelet),
			cell("%.1f", floor[m]), cell("%.2f", toFloor))
	}
	return table.Flush()
}

// ratios compares within each round, because a shared machine's speed drifts from one to the next.
func ratios(values, bases []float64) (each []float64) {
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

func cell(format string, values []float64) string {
	if len(values) == 0 {
		return ""
	}
	return fmt.Sprintf(format, median(values))
}

func barCell(m measure, toKubelet []float64) string {
	switch {
	case m.bar == 0 || *rival != "":
		return ""
	case len(toKubelet) > 0 && median(toKubelet) > m.bar:
		return fmt.Sprintf("%.2f, missed", m.bar)
	default:
		return fmt.Sprintf("%.2f", m.bar)
	}
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
