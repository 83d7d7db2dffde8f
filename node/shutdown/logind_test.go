package shutdown

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// fakeLogind is logind and every connection to it.
type fakeLogind struct {
	n      *node
	dropIn string
	// events has an announcement, or nil for the loss of the bus.
	events chan *bool

	mu        sync.Mutex
	away      bool
	preparing bool
	delay     time.Duration
	// capped means that another drop-in has the last word on the delay.
	capped bool
	locks  []*os.File
}

func newFakeLogind(n *node) *fakeLogind {
	return &fakeLogind{n: n, dropIn: filepath.Join(n.TempDir(), "logind.conf.d/99.conf"), events: make(chan *bool), delay: time.Minute}
}

// follow starts an agent's Logind, and lets it settle.
func (f *fakeLogind) follow() {
	l := NewLogind(f.n.Manager, LogindOptions{DropIn: f.dropIn})
	l.dial = func(context.Context) (bus, error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.away {
			return nil, errors.New("no bus")
		}
		return f, nil
	}
	ctx, cancel := context.WithCancel(f.n.Context())
	l.Start(ctx)
	if f.preparing && !f.n.ShuttingDown() {
		f.n.Error("pods could start before the shutdown is noticed")
	}
	var running sync.WaitGroup
	running.Go(func() { _ = l.Run(ctx) })
	f.n.Cleanup(func() {
		cancel()
		running.Wait()
		check.Equal(f.n, "locks after Run", f.held(), 0)
	})
	synctest.Wait()
}

func (f *fakeLogind) change(edit func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit()
}

func (f *fakeLogind) announce(preparing bool) {
	f.change(func() { f.preparing = preparing })
	f.events <- &preparing
	synctest.Wait()
}

func (f *fakeLogind) held() (count int) {
	synctest.Wait()
	f.change(func() {
		f.locks = slices.DeleteFunc(f.locks, func(lock *os.File) bool { _, err := lock.Stat(); return err != nil })
		count = len(f.locks)
	})
	return count
}

func (f *fakeLogind) maxDelay(context.Context) (delay time.Duration, _ error) {
	f.change(func() { delay = f.delay })
	return delay, nil
}

func (f *fakeLogind) isPreparing(context.Context) (preparing bool, _ error) {
	f.change(func() { preparing = f.preparing })
	return preparing, nil
}

func (f *fakeLogind) reloadLogind(context.Context) error {
	content, err := os.ReadFile(f.dropIn)
	_, seconds, _ := strings.Cut(string(content), "\n[Login]\nInhibitDelayMaxSec=")
	f.change(func() {
		if err == nil && !f.capped {
			f.delay, err = time.ParseDuration(strings.TrimSpace(seconds) + "s")
		}
	})
	return err
}

func (f *fakeLogind) inhibit(context.Context) (*os.File, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.preparing {
		return nil, errors.New("the operation is already running")
	}
	lock, err := os.Open(os.DevNull)
	f.locks = append(f.locks, lock)
	return lock, err
}

func (f *fakeLogind) nextAnnouncement(ctx context.Context) (bool, error) {
	select {
	case preparing := <-f.events:
		if preparing == nil {
			return false, errors.New("the bus has gone")
		}
		return *preparing, nil
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

func (*fakeLogind) close() {}

func TestLockIsHeldUntilPodsHaveStopped(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		n.run(nodekit.SourceAPI, newPod("web", 0), 5*time.Second)
		logind := newFakeLogind(n)
		logind.follow()
		for round := range 2 {
			check.Equal(n, fmt.Sprint("locks before shutdown ", round), logind.held(), 1)
			logind.announce(true)
			logind.announce(true)
			time.Sleep(5*time.Second - 1)
			check.Equal(n, "locks while a pod stops", logind.held(), 1)
			time.Sleep(time.Nanosecond)
			check.Equal(n, "locks after", logind.held(), 0)
			check.Equal(n, "ready", n.isReady(), false)
			logind.announce(false)
			check.Equal(n, "ready after a cancellation", n.isReady(), true)
		}

		logind.announce(true)
		logind.announce(false)
		check.Equal(n, "locks after an early cancellation", logind.held(), 1)
		if _, err := os.Stat(logind.dropIn); err == nil {
			n.Error("a delay that was long enough has been changed")
		}
	})
}

func TestDelayIsRaisedOrElseObeyed(t *testing.T) {
	for capped, want := range map[bool]string{false: "0s: end web in 17s", true: "0s: end web in 2s"} {
		onNode(t, Options{}, func(n *node) {
			n.run(nodekit.SourceAPI, newPod("web", 0), time.Hour)
			logind := newFakeLogind(n)
			logind.delay, logind.capped = 6*time.Second, capped
			logind.follow()
			time.Sleep(time.Minute)
			check.Equal(n, "locks", logind.held(), 1)
			n.began = time.Now()
			logind.announce(true)
			n.want(want)
		})
	}
}

func TestAgentThatStartsDuringAShutdownCarriesItOn(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		n.run(nodekit.SourceAPI, newPod("critical", CriticalPriority), 0)
		logind := newFakeLogind(n)
		logind.preparing = true
		logind.follow()
		n.want("0s: end critical in 7s", "0s: flush")
		logind.announce(false)
		check.Equal(n, "ready", n.isReady(), true)
		check.Equal(n, "locks", logind.held(), 1)
	})
}

func TestWhatHappensWhileTheBusIsAwayIsCaughtUp(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		logind := newFakeLogind(n)
		logind.away = true
		logind.follow()
		logind.change(func() { logind.away = false })
		time.Sleep(time.Second)
		check.Equal(n, "locks once the bus is up", logind.held(), 1)

		for _, preparing := range []bool{false, true, false} {
			logind.events <- nil
			logind.change(func() { logind.preparing = preparing })
			time.Sleep(reconnects.Max)
			check.Equal(n, "locks", logind.held(), map[bool]int{false: 1, true: 0}[preparing])
			check.Equal(n, "shutting down", n.ShuttingDown(), preparing)
		}
	})
}

func TestReconnectingCancelsNoShutdownOfTheEmbedder(t *testing.T) {
	onNode(t, Options{}, func(n *node) {
		logind := newFakeLogind(n)
		logind.follow()
		check.Must(n, n.ShutDown(n.Context()))
		logind.events <- nil
		time.Sleep(reconnects.Max)
		check.Equal(n, "shutting down", n.ShuttingDown(), true)
	})
}
