package daemon

import (
	"context"
	"fmt"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/go-logr/logr"
)

// notifier keeps systemd informed. Outside a unit of Type=notify it does nothing.
type notifier struct {
	healthy  func() error
	started  <-chan struct{}
	watchdog time.Duration // zero if there is none
}

func newNotifier(opts RunOptions) (notifier, error) {
	watchdog, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		return notifier{}, fmt.Errorf("systemd's watchdog: %w", err)
	}
	if opts.Healthy == nil {
		opts.Healthy = func() error { return nil }
	}
	return notifier{opts.Healthy, opts.Started, watchdog}, nil
}

func (n notifier) Run(ctx context.Context) error {
	log := logr.FromContextOrDiscard(ctx)
	send := func(state string) {
		if _, err := systemd.SdNotify(false, state); err != nil {
			log.Error(err, "Could not notify systemd", "state", state)
		}
	}
	if n.started != nil {
		select {
		case <-n.started:
		case <-ctx.Done():
			return nil
		}
	}
	send(systemd.SdNotifyReady)
	defer send(systemd.SdNotifyStopping)

	feed := time.Tick(n.watchdog / 3) // One may be missed. With no watchdog, none comes.
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-feed:
		}
		if err := n.healthy(); err != nil {
			log.Error(err, "Not feeding systemd's watchdog")
		} else {
			send(systemd.SdNotifyWatchdog)
		}
	}
}
