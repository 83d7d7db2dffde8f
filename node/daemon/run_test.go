package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// slowPart takes its time to stop, and then blames the context.
type slowPart time.Duration

func (p slowPart) Run(ctx context.Context) error {
	<-ctx.Done()
	time.Sleep(time.Duration(p))
	return ctx.Err()
}

// drainingPart takes its time to drain, and stops after that.
type drainingPart struct{ slowPart }

func (p drainingPart) Drain(ctx context.Context) {
	select {
	case <-time.After(time.Duration(p.slowPart)):
	case <-ctx.Done():
	}
}

// briefPart ends by itself after a second.
type briefPart struct{ err error }

func (p briefPart) Run(context.Context) error {
	time.Sleep(time.Second)
	return p.err
}

func TestRunEnds(t *testing.T) {
	broken := errors.New("broken")
	const signal = time.Minute
	for name, test := range map[string]struct {
		parts []Part
		after time.Duration
		err   error
		stuck bool
	}{
		"when its parts have stopped":      {parts: []Part{slowPart(0), slowPart(time.Second)}, after: signal + time.Second},
		"not for a part that is done":      {parts: []Part{briefPart{}}, after: signal},
		"when a part has drained":          {parts: []Part{drainingPart{slowPart(30 * time.Second)}}, after: signal + 30*time.Second},
		"in spite of a stuck drain":        {parts: []Part{drainingPart{slowPart(time.Hour)}}, after: signal + 64*time.Second, stuck: true},
		"for a part that fails":            {parts: []Part{slowPart(0), briefPart{broken}}, after: time.Second, err: broken},
		"in spite of a stuck part":         {parts: []Part{slowPart(time.Hour), briefPart{}}, after: signal + 4*time.Second, stuck: true},
		"for a failure beside a stuck one": {parts: []Part{slowPart(time.Hour), briefPart{broken}}, after: 5 * time.Second, err: broken, stuck: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var logged string
				log := funcr.New(func(_, line string) { logged += line }, funcr.Options{})
				ctx, cancel := context.WithTimeout(logr.NewContext(t.Context(), log), signal)
				defer cancel()
				start := time.Now()
				if err := Run(ctx, test.parts, RunOptions{}); !errors.Is(err, test.err) || time.Since(start) != test.after {
					t.Errorf("got %v after %v, want %v after %v", err, time.Since(start), test.err, test.after)
				}
				if strings.Contains(logged, fmt.Sprintf(`"parts"=["%T"]`, test.parts[0])) != test.stuck {
					t.Errorf("the log is %q", logged)
				}
				time.Sleep(time.Hour) // for what was left behind
			})
		})
	}
}

func TestWatchdogIsFedOnlyWhileHealthy(t *testing.T) {
	t.Chdir(t.TempDir())
	systemd, err := net.ListenPacket("unixgram", "notify")
	check.Must(t, err)
	defer systemd.Close()
	t.Setenv("NOTIFY_SOCKET", "notify")
	t.Setenv("WATCHDOG_USEC", "30000000")
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var sick atomic.Bool
		time.AfterFunc(25*time.Second, func() { sick.Store(true) })
		check.Must(t, Run(ctx, nil, RunOptions{Healthy: func() error {
			if sick.Load() {
				return errors.New("sick")
			}
			return nil
		}}))
	})
	for _, want := range []string{"READY=1", "WATCHDOG=1", "WATCHDOG=1", "STOPPING=1"} {
		message := make([]byte, 100)
		n, _, err := systemd.ReadFrom(message)
		if check.Must(t, err); string(message[:n]) != want {
			t.Fatalf("got %q, want %q", message[:n], want)
		}
	}
}
