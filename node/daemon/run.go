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

// RunOptions configure [Run]. The zero value works.
type RunOptions struct {
	// Healthy returns why systemd's watchdog must not be fed, or nil. It must not
	// block. Without it, the watchdog is always fed.
	Healthy func() error
	// StopTimeout is how long the parts may take to stop. Zero means 4 seconds.
	StopTimeout time.Duration
}

// Run runs the parts until ctx ends or one fails, and returns that failure or nil.
// In a systemd unit of Type=notify, it reports readiness and feeds the watchdog.
//
// A part that outlasts the stop timeout, as one stuck on a dead disk may, is named
// in the log and left behind. So the caller should exit once Run returns.
func Run(ctx context.Context, parts []Part, opts RunOptions) error {
	if opts.StopTimeout < 0 {
		return errors.New("daemon: StopTimeout is negative")
	}
	notifier, err := newNotifier(opts.Healthy)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	type exit struct {
		part int
		err  error
	}
	exits, running := make(chan exit, len(parts)+1), map[int]string{}
	for i, part := range append(slices.Clip(parts), notifier) {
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
	for timeout := time.After(cmp.Or(opts.StopTimeout, 4*time.Second)); len(running) > 0; {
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
