package image

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestPullsAreShared(t *testing.T) {
	withRig(t, Options{Secrets: secrets{"alice": login("alice")}}, func(t *testing.T, r *rig) {
		pulls := r.gatePulls()
		var results []<-chan error
		for i := range 20 {
			results = append(results, r.begin(r.ctx, newPod(fmt.Sprint(i)), web))
		}
		equal(t, "pulls for equal pods", r.takeUsers(), []string{""})

		results = append(results, r.begin(r.ctx, newPod("with a secret", "alice"), web))
		equal(t, "pulls for other credentials", r.takeUsers(), []string{"alice"})

		stranger := newPod("stranger")
		stranger.Namespace = "other"
		results = append(results, r.begin(r.ctx, stranger, web))
		equal(t, "pulls for another namespace", r.takeUsers(), []string{""})

		close(pulls)
		for _, result := range results {
			check.Must(t, <-result)
		}
		equal(t, "later pulls", r.takeUsers(), nil)
	})
}

func TestPullEndsWithItsLastWaiter(t *testing.T) {
	withRig(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig) {
		pulls := r.gatePulls()
		abandon := func(image string) func() {
			ctx, cancel := context.WithCancel(r.ctx)
			result := r.begin(ctx, newPod("leaving"), image)
			return func() {
				cancel()
				if err := <-result; !errors.Is(err, context.Canceled) {
					t.Errorf("got %v, want the context's error", err)
				}
				synctest.Wait()
			}
		}
		leave, staying := abandon(web), r.begin(r.ctx, newPod("staying"), web)
		leave()
		pulls <- struct{}{}
		check.Must(t, <-staying)
		equal(t, "pulls when the pod that began one left", len(r.takePulls()), 1)

		leave, leaveQueue, next := abandon(tagOf("a")), abandon(tagOf("b")), r.begin(r.ctx, newPod("next"), tagOf("c"))
		r.takePulls()
		leaveQueue()
		leave()
		equal(t, "pull that got the slot", r.takePulls()[0].GetImage().GetImage(), tagOf("c"))
		close(pulls)
		check.Must(t, <-next)
		check.Must(t, r.pull(newPod("leaving"), tagOf("a"))) // Leaving is no failure to back off from.
	})
}

func TestParallelPullsAreBounded(t *testing.T) {
	for limit, want := range map[int]int{0: 10, 1: 1, 3: 3} {
		withRig(t, Options{MaxParallelPulls: limit}, func(t *testing.T, r *rig) {
			pulls := r.gatePulls()
			var results []<-chan error
			for i := range 10 {
				results = append(results, r.begin(r.ctx, newPod("pod"), tagOf(fmt.Sprint(i))))
			}
			equal(t, "pulls under way", r.runtime.Calls("PullImage"), want)

			r.addImage("present", 1)
			_, err := r.configure(r.ctx, newPod("other"), tagOf("present"), "IfNotPresent")
			check.Must(t, err)

			pulls <- struct{}{}
			synctest.Wait()
			equal(t, "pulls begun once one has ended", r.runtime.Calls("PullImage"), min(want+1, 10))
			close(pulls)
			for _, result := range results {
				check.Must(t, <-result)
			}
		})
	}
}

func TestPullsOverTheRateWait(t *testing.T) {
	withRig(t, Options{PullQPS: 2, PullBurst: 3}, func(t *testing.T, r *rig) {
		began := time.Now()
		for i := range 7 {
			check.Must(t, r.pull(newPod("pod"), tagOf(fmt.Sprint(i))))
		}
		equal(t, "time for four pulls past the burst", time.Since(began), 2*time.Second)
	})
}
