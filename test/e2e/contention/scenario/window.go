//go:build e2e

package scenario

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// window is what happened to a container between two readings. Times are in seconds.
type window struct {
	metrics series
	// From the schedstat files of its processes. A scrape takes time, so the wait
	// over the same window is known only to lie between two bounds.
	ran, waitedMin, waitedMax float64
}

func (w window) wait(cause string) float64 { return w.metrics["cpu_wait_seconds_total "+cause] }

func (w window) preemptions(cause string) float64 { return w.metrics["preemptions_total "+cause] }

func (w window) delay() float64 { return w.metrics["runqueue_delay_seconds"] + w.wait("quota") }

func (w window) topOffender() (top string) {
	var most float64
	for key, delay := range w.metrics {
		if pod, ok := strings.CutPrefix(key, "offender_wait_seconds_total "); ok && delay > most {
			top, most = pod, delay
		}
	}
	return top
}

func (w window) agreesWithKernel() error {
	if w.waitedMin < 1 || w.delay() > 1.1*w.waitedMin || w.delay() < 0.9*w.waitedMax {
		return fmt.Errorf("the delay is not schedstat's: %v", w)
	}
	return nil
}

func (w window) String() string {
	return fmt.Sprintf("ran %.3f s and waited %.3f s (schedstat: %.3f to %.3f): self %.3f, neighbour %.3f, system %.3f, quota %.3f; top offender %q",
		w.ran, w.delay(), w.waitedMin, w.waitedMax, w.wait("self"), w.wait("neighbour"), w.wait("system"), w.wait("quota"), w.topOffender())
}

// measure returns the first window, from now on, that passes the check.
func (l *workload) measure(t *testing.T, what string, holds func(window) error) (w window) {
	t.Helper()
	testbed.Eventually(t, "the metrics of "+l.Name, func(ctx context.Context) error {
		_, err := l.read(ctx, t)
		return err
	})
	first, err := l.read(t.Context(), t)
	check.Must(t, err)
	testbed.Eventually(t, what, func(ctx context.Context) error {
		last, err := l.read(ctx, t)
		if err != nil {
			return err
		}
		w = window{last.metrics.minus(first.metrics), last.ran - first.ran, last.waitedMin - first.waitedMax, last.waitedMax - first.waitedMin}
		return holds(w)
	})
	t.Logf("%s: %v", what, w)
	return w
}

// read returns the window since the container's start.
func (l *workload) read(ctx context.Context, t *testing.T) (w window, err error) {
	_, w.waitedMin = l.schedstat(t)
	w.metrics, err = l.node.scrape(ctx, l.Name, "main")
	w.ran, w.waitedMax = l.schedstat(t)
	return w, err
}

func (l *workload) schedstat(t *testing.T) (ran, waited float64) {
	for _, pid := range l.processes(t) {
		line, err := os.ReadFile(fmt.Sprintf("/proc/%d/schedstat", pid))
		check.Must(t, err)
		var r, w float64
		_, err = fmt.Sscan(string(line), &r, &w)
		check.Must(t, err)
		ran, waited = ran+r/1e9, waited+w/1e9
	}
	return ran, waited
}
