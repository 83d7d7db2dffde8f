package main

import (
	"fmt"
	"iter"
	"os"
	"slices"
	"time"
)

// An entry is one column's share of a part.
type entry struct {
	name    string
	results series
	work    func(*run) results
}

// takeTurns runs one entry at a time, until it ends or passes its turn.
func takeTurns(part part, entries []entry) {
	var unfinished []func() (struct{}, bool)
	for _, e := range entries {
		resume, stop := iter.Pull(func(yield func(struct{}) bool) {
			e.measure(part, &run{pass: func() { yield(struct{}{}) }})
		})
		defer stop()
		unfinished = append(unfinished, resume)
	}
	for len(unfinished) > 0 {
		resume := unfinished[0]
		unfinished = unfinished[1:]
		if _, passed := resume(); passed {
			unfinished = append(unfinished, resume)
		}
	}
}

// measure does the work, and then removes all of it.
func (e entry) measure(part part, t *run) {
	start, stolenBefore := time.Now(), stolenTime(t)
	r := e.work(t)
	r[stolenCPU] = milliseconds(stolenTime(t)-stolenBefore) / time.Since(start).Seconds()
	t.Logf("%s, %s: %.1f %s, with %.0f millicores stolen", part.name, e.name, r[part.headline], part.headline.unit, r[stolenCPU])
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
	e.results.Add(r)
}

// run stands in for a test.
type run struct {
	// pass lets the other entries go on, and returns when it is this one's turn again. The speed of a
	// shared machine drifts within seconds, so what is to be compared is best measured close together.
	pass     func()
	cleanups []func()
}

func (*run) Helper()                             {}
func (*run) Name() string                        { return "bench" }
func (*run) Failed() bool                        { return false }
func (t *run) Cleanup(f func())                  { t.cleanups = append(t.cleanups, f) }
func (*run) Logf(format string, args ...any)     { fmt.Fprintf(os.Stderr, format+"\n", args...) }
func (t *run) Errorf(format string, args ...any) { t.Fatalf(format, args...) }

func (t *run) Fatalf(format string, args ...any) {
	t.Logf(format, args...)
	os.Exit(1)
}

func (t *run) must(err error) {
	if err != nil {
		t.Fatalf("%v", err)
	}
}
