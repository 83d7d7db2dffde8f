package sim

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

var (
	first     = flag.Uint64("first", 0, "the first seed")
	seeds     = flag.Uint64("seeds", 10, "how many seeds to run")
	verbosity = flag.Int("log", 0, "the level of the agent's log, which a failed run prints")
)

const (
	stormLength = 5 * time.Minute
	// healingTime covers the longest crash back-off, and a hung call before it.
	healingTime = 10 * time.Minute
	maxPods     = 6
)

func TestSimulation(t *testing.T) {
	var faults atomic.Int64
	t.Cleanup(func() { t.Logf("%d faults", faults.Load()) })
	for seed := *first; seed < *first+*seeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, seed)
				if err := w.simulate(); err != nil {
					t.Errorf("%v\n\n%s", err, w.history())
				}
				faults.Add(int64(w.faults))
			})
		})
	}
}

func (w *world) simulate() error {
	ctx, stop := context.WithCancel(context.Background())
	var actors sync.WaitGroup
	defer func() {
		stop()
		actors.Wait()
		w.cri.Close()
		time.Sleep(time.Hour) // client-go's goroutines finish their waits.
	}()
	w.changeSettings()
	w.createPod(server)
	w.driver.install()
	w.driver.start()
	actors.Go(func() { w.driver.supervise(ctx) })
	actors.Go(func() { w.driver.control(ctx) })
	actors.Go(func() { w.supervise(ctx) })
	// A restore to before the Node was made would count as its deletion.
	for w.checkNode() != nil && time.Since(w.born) < healingTime {
		time.Sleep(time.Second)
	}

	w.stormy.Store(true)
	w.storm()
	w.stormy.Store(false)
	w.note("the storm is over")
	last := w.life.Load()
	w.createPod(w.anyKind())

	var disagreement error
	for end := time.Now().Add(healingTime); time.Now().Before(end); {
		time.Sleep(5 * time.Second)
		if disagreement = w.checkAgreement(); disagreement == nil {
			break
		}
	}
	// The agent that the last fault killed has a successor, and that must be the last.
	if current := w.life.Load(); current != last && current.connected.Err() != nil {
		return errors.New("the agent did not stay up")
	}
	return errors.Join(disagreement, w.checkSafety())
}

// storm changes the cluster every few seconds.
func (w *world) storm() {
	restore := w.backUp()
	for end := time.Now().Add(stormLength); time.Now().Before(end); time.Sleep(time.Duration(w.intN(10_000)) * time.Millisecond) {
		w.checkExplanations()
		pods := w.apiPods()
		switch n := w.intN(100); {
		case n < 60 && len(pods) < maxPods:
			w.createPod(w.anyKind())
		case n < 70 && len(pods) > 0:
			w.deletePod(pods[w.intN(len(pods))].Name)
		case n < 76:
			w.growVolume()
		case n < 85:
			w.changeSettings()
		case n < 91:
			restore = w.backUp()
		case n < 94:
			w.restored.Store(true)
			restore()
		case n < 97:
			w.jumpClock()
		default:
			w.noteFault("the agent is killed")
			w.life.Load().die()
		}
	}
}
