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
	watchdog time.Duration // zero if there is none
}

func newNotifier(healthy func() error) (notifier, error) {
	watchdog, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		return notifier{}, fmt.Errorf("systemd's watchdog: %w", err)
	}
	if healthy == nil {
		healthy = func() error { return nil }
	}
	return notifier{healthy, watchdog}, nil
}

func (n notifier) Run(ctx context.Context) error {
	log := logr.FromContextOrDiscard(ctx)
	send := func(state string) {
		if _, err := systemd.SdNotify(false, state); err != nil {
			log.Error(err, "Could not notify systemd", "state", state)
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
