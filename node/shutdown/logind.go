package shutdown

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/backoff"
)

const (
	// callTimeout bounds a call on the bus.
	callTimeout = 5 * time.Second
	// logind reloads in the background, so its limit is read this often, and this far apart.
	reloadChecks, reloadPause = 10, 200 * time.Millisecond
)

var reconnects = backoff.Policy{Initial: time.Second, Max: 30 * time.Second}

// LogindOptions configure a [Logind]. The zero value works.
type LogindOptions struct {
	// DropIn is the file in which logind's InhibitDelayMaxSec is raised, if that is less than
	// the groups need. The default is the kubelet's, /etc/systemd/logind.conf.d/99-kubelet.conf.
	DropIn string
}

// Logind ties a [Manager] to systemd-logind. It holds a lock that delays any shutdown of the
// machine, and lets go once the pods have stopped.
//
// logind grants only so much delay. If that can't be raised, as when another drop-in sets
// it, the groups' periods are shortened to fit.
type Logind struct {
	manager *Manager
	dropIn  string
	dial    func(context.Context) (bus, error)

	// Start and then Run use the rest, one after the other.

	// bus is nil while there is no connection.
	bus bus
	// lock is nil while none is held.
	lock *os.File
	// maxDelay is how long logind waits for the lock.
	maxDelay time.Duration
	// announced is the shutdown that logind has announced, or nil. Only that is logind's to cancel.
	announced *attempt
	stopping  sync.WaitGroup
}

// NewLogind returns a Logind that does nothing until it is started or run.
func NewLogind(manager *Manager, opts LogindOptions) *Logind {
	return &Logind{manager: manager, dropIn: cmp.Or(opts.DropIn, "/etc/systemd/logind.conf.d/99-kubelet.conf"), dial: dialSystemBus}
}

// Start learns whether the machine is shutting down already, so call it before any pod is
// started. It takes at most a few seconds, and leaves failures for [Logind.Run] to retry.
func (l *Logind) Start(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	connection, err := l.dial(ctx)
	if err != nil {
		return
	}
	defer connection.close()
	if preparing, _ := connection.isPreparing(ctx); preparing {
		l.announced = l.manager.begin(ctx)
	}
}

// Run follows logind until ctx ends, and then returns nil. It retries every failure.
func (l *Logind) Run(ctx context.Context) error {
	log := logr.FromContextOrDiscard(ctx).WithName("shutdown")
	ctx = logr.NewContext(ctx, log)
	defer l.stopping.Wait()
	defer func() { l.setLock(nil) }()
	if l.announced != nil {
		l.stopPods(ctx)
	}

	var delay time.Duration
	var lastErr string
	for {
		began := time.Now()
		err := l.follow(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if time.Since(began) > reconnects.Max {
			delay, lastErr = 0, ""
		}
		if err.Error() != lastErr {
			log.Error(err, "Pods can't be stopped before a shutdown of the machine; will keep trying")
		}
		delay, lastErr = reconnects.Next(delay), err.Error()
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil
		}
	}
}

// follow acts on logind's announcements for as long as one connection lasts. A lock outlasts that.
func (l *Logind) follow(ctx context.Context) (err error) {
	if l.bus, err = l.dial(ctx); err != nil {
		return fmt.Errorf("connecting to the system bus: %w", err)
	}
	defer l.bus.close()
	if err := l.negotiateDelay(ctx); err != nil {
		return err
	}
	// An announcement may have been missed. If logind can't tell, the last one stands.
	preparing, err := l.bus.isPreparing(ctx)
	if err != nil {
		preparing = l.announced != nil
	}

	for {
		if preparing {
			l.shutDown(ctx)
		} else if err := l.standBy(ctx); err != nil {
			return err
		}
		if preparing, err = l.bus.nextAnnouncement(ctx); err != nil {
			return err
		}
	}
}

// negotiateDelay has logind grant the time that the groups need, if it will.
func (l *Logind) negotiateDelay(ctx context.Context) (err error) {
	if l.maxDelay, err = l.bus.maxDelay(ctx); err != nil {
		return fmt.Errorf("reading logind's InhibitDelayMaxSec: %w", err)
	}
	needed := l.manager.schedule.total()
	if l.maxDelay >= needed {
		return nil
	}
	if err := l.raiseDelay(ctx, needed); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "logind allows a shutdown less time than is configured, so pods will get less",
			"configured", needed, "allowed", l.maxDelay)
	}
	return nil
}

func (l *Logind) raiseDelay(ctx context.Context, needed time.Duration) error {
	seconds := int64((needed + time.Second - 1) / time.Second)
	content := fmt.Appendf(nil, "# The node agent needs this long to stop its pods.\n[Login]\nInhibitDelayMaxSec=%d\n", seconds)
	if err := os.MkdirAll(filepath.Dir(l.dropIn), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(l.dropIn, content, 0o644); err != nil {
		return err
	}
	if err := l.bus.reloadLogind(ctx); err != nil {
		return fmt.Errorf("reloading logind: %w", err)
	}
	for range reloadChecks {
		select {
		case <-time.After(reloadPause):
		case <-ctx.Done():
			return ctx.Err()
		}
		if granted, err := l.bus.maxDelay(ctx); err == nil {
			l.maxDelay = granted
		}
		if l.maxDelay >= needed {
			return nil
		}
	}
	return fmt.Errorf("%s has had no effect: a later drop-in may set InhibitDelayMaxSec too", l.dropIn)
}

// standBy undoes an announced shutdown, and takes the lock for the next.
func (l *Logind) standBy(ctx context.Context) error {
	if l.announced != nil {
		logr.FromContextOrDiscard(ctx).Info("The shutdown of the machine has been cancelled")
		l.announced = nil
		l.manager.Resume()
	}
	// logind may have lost the last lock in a restart, so that is never trusted.
	lock, err := l.bus.inhibit(ctx)
	if err != nil {
		return fmt.Errorf("taking logind's shutdown lock: %w", err)
	}
	l.setLock(lock)
	return nil
}

func (l *Logind) setLock(lock *os.File) {
	if l.lock != nil {
		l.lock.Close()
	}
	l.lock = lock
}

// shutDown begins a shutdown, unless one has been announced before.
func (l *Logind) shutDown(ctx context.Context) {
	if l.announced != nil {
		return
	}
	l.announced = l.manager.begin(ctx)
	// The limit may have changed since it was negotiated. A slow answer would cost the pods their time.
	askCtx, cancel := context.WithTimeout(ctx, reloadPause)
	defer cancel()
	if granted, err := l.bus.maxDelay(askCtx); err == nil {
		l.maxDelay = granted
	}
	l.stopPods(ctx)
}

// stopPods carries out the announced shutdown in the background, and then gives up the lock.
func (l *Logind) stopPods(ctx context.Context) {
	announced, lock := l.announced, l.lock
	l.lock = nil
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(l.maxDelay, l.manager.schedule.total()))
	l.stopping.Go(func() {
		defer cancel()
		defer lock.Close() // An agent that started after the announcement has none, which is harmless.
		switch err := l.manager.carryOut(ctx, announced); {
		case err == nil:
			logr.FromContextOrDiscard(ctx).Info("All pods have stopped, so the machine may go down")
		case !errors.Is(err, ErrResumed):
			logr.FromContextOrDiscard(ctx).Error(err, "The time for the shutdown is over")
		}
	})
}
