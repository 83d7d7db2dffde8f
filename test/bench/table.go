package main

import (
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/nodekit/nodekit/test/internal/figure"
)

// series has a contender's rounds.
type series = figure.Series[measure]

func printTable(out io.Writer, floor, kubelet, agent series) error {
	table := tabwriter.NewWriter(out, 0, 0, 1, ' ', tabwriter.Debug)
	fmt.Fprintln(table, "\t Measure\t Unit\t kubelet\t nodeagent\t × kubelet\t Bar\t Floor\t × floor\t")
	for _, m := range rows {
		if len(agent[m]) == 0 {
			continue
		}
		toKubelet, toFloor := figure.Ratios(agent[m], kubelet[m]), figure.Ratios(agent[m], floor[m])
		bar := ""
		if *rival == "" {
			bar = figure.Bar("%.2f", m.bar, toKubelet)
		}
		fmt.Fprintf(table, "\t %s\t %s\t %s\t %s\t %s\t %s\t %s\t %s\t\n", m.name, m.unit,
			figure.Cell("%.1f", kubelet[m]), figure.Cell("%.1f", agent[m]), figure.Cell("%.2f", toKubelet), bar,
			figure.Cell("%.1f", floor[m]), figure.Cell("%.2f", toFloor))
	}
	return table.Flush()
}
