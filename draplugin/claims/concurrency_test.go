package claims

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// inBackground starts f, and returns once it has finished or is blocked.
func inBackground(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	synctest.Wait()
	return result
}

// hold blocks the calls that contain the text, until resume is called.
func (r *rig) hold(text string) (resume func()) {
	resumed := make(chan struct{})
	r.during = func(ctx context.Context, call string) error {
		if strings.Contains(call, text) {
			select {
			case <-resumed:
			case <-ctx.Done():
			}
		}
		return ctx.Err()
	}
	return func() { close(resumed) }
}

func TestPodJoinsDuringUnprepare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		leaver, joiner := r.newPod("leaver", "x"), r.newPod("joiner", "x")
		check.Must(t, r.preparePod(leaver))
		resume := r.hold("unprepare")
		left := inBackground(func() error { return r.release("leaver") })
		joined := inBackground(func() error { return r.preparePod(joiner) })
		r.expectCalls("gpu prepare x", "gpu unprepare x")
		resume()
		check.Must(t, errors.Join(<-left, <-joined))
		r.expectCalls("gpu prepare x")
		r.expectDevices(joiner, "cdi=g0")
		check.Must(t, r.release("joiner"))
		r.expectNothingLeft()
	})
}

func TestUnprepareNeverOvertakesAnAbandonedPrepare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.claim("x", "gpu:g0:a")
		pod := r.newPod("pod", "x")
		resume := r.hold("gpu prepare")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		fails(t, r.PreparePod(ctx, nodekit.PodArgs{Pod: pod}), "deadline exceeded")
		equal(t, "the wait of a caller that gave up", time.Since(start), time.Second)

		released := inBackground(func() error { return r.release("pod") })
		r.expectCalls("gpu prepare x")
		resume()
		check.Must(t, <-released)
		r.expectCalls("gpu unprepare x")
		r.expectNothingLeft()
	})
}

func TestHungDriverDelaysOnlyItsOwnPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.claim("hangs", "bad:b0:a")
		r.claim("shared", "gpu:g0:a")
		stuck, other := r.newPod("stuck", "hangs", "shared"), r.newPod("other", "shared")
		r.hold("bad")
		start := time.Now()
		result := inBackground(func() error { return r.preparePod(stuck) })
		check.Must(t, r.preparePod(other))
		check.Must(t, r.release("other"))
		equal(t, "delay of the other pod", time.Since(start), 0)
		fails(t, <-result, "deadline exceeded")
		equal(t, "delay of the driver's own", time.Since(start), 45*time.Second)
	})
}

// TestChurn has pods share claims at random, while calls take any time and often fail.
func TestChurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		claims := []string{"x", "y", "z"}
		for _, name := range claims {
			r.claim(name, "gpu:g:a", "nic:n:b")
		}
		random := rand.New(rand.NewPCG(1, 1))
		roll := func(n int) int {
			r.mu.Lock()
			defer r.mu.Unlock()
			return random.IntN(n)
		}
		r.during = func(context.Context, string) error {
			time.Sleep(time.Duration(roll(50)) * time.Millisecond)
			if roll(4) == 0 {
				return errors.New("a fault")
			}
			return nil
		}
		var pods []*v1.Pod
		for i := range 60 {
			pods = append(pods, r.newPod(fmt.Sprint("pod", i), claims[roll(3)], claims[roll(3)]))
		}
		var lives sync.WaitGroup
		for _, pod := range pods {
			lives.Go(func() {
				time.Sleep(time.Duration(roll(3000)) * time.Millisecond)
				if r.preparePod(pod) == nil {
					time.Sleep(time.Duration(roll(50)) * time.Millisecond)
					r.mu.Lock()
					for _, c := range pod.Spec.ResourceClaims {
						if name := *c.ResourceClaimName; !r.prepared["gpu/"+name] || !r.prepared["nic/"+name] {
							t.Errorf("%s runs, and claim %s is not prepared", pod.Name, name)
						}
					}
					r.mu.Unlock()
				}
				for r.release(pod.UID) != nil {
					time.Sleep(10 * time.Millisecond)
				}
			})
		}
		lives.Wait()
		r.expectNothingLeft()
	})
}
