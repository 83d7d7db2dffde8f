package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/nodekit/nodekit/node/contention"
)

const maxRows = 20

// table shows the containers that waited between two readings, the most hindered first.
func table(earlier, later []contention.Stats) string {
	type key struct {
		pod       contention.PodRef
		container string
	}
	before := map[key]contention.Stats{}
	for _, s := range earlier {
		before[key{s.Pod, s.Container}] = s
	}
	var rows []contention.Stats
	for _, s := range later {
		if s = s.Since(before[key{s.Pod, s.Container}]); s.Self.Delay+s.Quota.Delay+s.System.Delay+s.Neighbours.Delay > 0 {
			rows = append(rows, s)
		}
	}
	slices.SortStableFunc(rows, func(a, b contention.Stats) int {
		return cmp.Or(cmp.Compare(b.Neighbours.Delay, a.Neighbours.Delay), cmp.Compare(b.System.Delay, a.System.Delay))
	})

	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "VICTIM\tP99 DELAY\tSELF\tQUOTA\tSYSTEM\tNEIGHBOURS\tTOP OFFENDER")
	for _, s := range rows[:min(len(rows), maxRows)] {
		offender := "-"
		if len(s.Offenders) > 0 {
			offender = s.Offenders[0].Pod.String()
		}
		fmt.Fprintf(columns, "%s/%s\t%v\t%v\t%v\t%v\t%v\t%s\n", s.Pod, s.Container, round(s.Waits.Quantile(0.99)),
			round(s.Self.Delay), round(s.Quota.Delay), round(s.System.Delay), round(s.Neighbours.Delay), offender)
	}
	columns.Flush()
	if len(rows) > maxRows {
		fmt.Fprintf(&text, "and %d more\n", len(rows)-maxRows)
	}
	return text.String()
}

// round keeps three digits.
func round(d time.Duration) time.Duration {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit)
}
