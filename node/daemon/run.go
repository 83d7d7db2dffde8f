package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/go-logr/logr"
)

// A Part is a component of an agent. Run blocks until ctx ends, and returns an
// error only if the agent can't go on.
type Part interface {
	Run(ctx context.Context) error
}

// A Drainer is a [Part] with work that must not be cut short, such as the start of a
// container. [Run] waits for that before its stop timeout begins.
type Drainer interface {
	// Drain begins no more such work, and returns when there is none or ctx ends.
	Drain(ctx context.Context)
}

// drainTimeout is within the 90 s that systemd gives a service to stop.
const drainTimeout = time.Minute

const defaultStopTimeout = 4 * time.Second

// RunOptions configure [Run]. The zero value works.
type RunOptions struct {
	// Healthy returns why systemd's watchdog must not be fed, or nil. It must not
	// block. Without it, the watchdog is always fed.
	Healthy func() error
	// Started, if set, holds back the report of readiness until it is closed.
	Started <-chan struct{}
	// StopTimeout is how long the parts may take to stop. Zero means 4 seconds.
	StopTimeout time.Duration
}

// Run is [Supervise] for a process's main function. In a systemd unit of Type=notify,
// it also reports readiness and feeds the watchdog.
func Run(ctx context.Context, parts []Part, opts RunOptions) error {
	if opts.StopTimeout < 0 {
		return errors.New("daemon: StopTimeout is negative")
	}
	notifier, err := newNotifier(opts)
	if err != nil {
		return err
	}
	return supervise(ctx, append(slices.Clip(parts), notifier), cmp.Or(opts.StopTimeout, defaultStopTimeout))
}

// Supervise runs the parts until ctx ends or one fails, and returns that failure or nil.
//
// A part that takes more than four seconds to stop, as one stuck on a dead disk may, is
// named in the log and left behind.
func Supervise(ctx context.Context, parts ...Part) error {
	return supervise(ctx, parts, defaultStopTimeout)
}

func supervise(ctx context.Context, parts []Part, stopTimeout time.Duration) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	type exit struct {
		part int
		err  error
	}
	exits, running := make(chan exit, len(parts)), map[int]string{}
	for i, part := range parts {
		running[i] = fmt.Sprintf("%T", part)
		go func() { exits <- exit{i, part.Run(ctx)} }()
	}

	var failure error
	for failure == nil && ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case e := <-exits:
			if delete(running, e.part); ctx.Err() == nil {
				failure = e.err
			}
		}
	}
	stop()
	drain(ctx, parts)
	for timeout := time.After(stopTimeout); len(running) > 0; {
		select {
		case e := <-exits:
			delete(running, e.part)
		case <-timeout:
			logr.FromContextOrDiscard(ctx).Error(nil, "Leaving parts behind that did not stop", "parts", slices.Sorted(maps.Values(running)))
			return failure
		}
	}
	return failure
}

func drain(ctx context.Context, parts []Part) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
	defer cancel()
	for _, part := range parts {
		if drainer, ok := part.(Drainer); ok {
			drainer.Drain(ctx)
		}
	}
}
