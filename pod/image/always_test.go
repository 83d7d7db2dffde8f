package image

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
)

// pointTag makes the tag web name the image with that ID.
func (r *rig) pointTag(id string) {
	r.runtime.AddImage(&runtimeapi.Image{Id: id, RepoTags: []string{web}})
}

// slowFirstPull holds the first pull back after it has resolved its tag.
func (r *rig) slowFirstPull() gate {
	g := make(gate)
	var seen atomic.Bool
	critest.After(r.runtime, func(ctx context.Context, _ *runtimeapi.PullImageRequest) error {
		if seen.Swap(true) {
			return nil
		}
		return g.pass(ctx)
	})
	return g
}

// askers are the ways to ask for web with the policy Always.
var askers = map[string]func(r *rig, pod *v1.Pod) (string, error){
	"container": func(r *rig, pod *v1.Pod) (string, error) {
		image, err := r.configure(r.ctx, pod, web, v1.PullAlways)
		return image.Ref, err
	},
	"volume": func(r *rig, pod *v1.Pod) (string, error) {
		image, err := r.EnsureImage(r.ctx, pod, v1.ImageVolumeSource{Reference: web, PullPolicy: v1.PullAlways}, nil)
		return image.Ref, err
	},
}

// beginAlways returns the ID that a pod is given, or the error.
func (r *rig) beginAlways(asker, pod string) <-chan string {
	result := make(chan string, 1)
	go func() {
		id, err := askers[asker](r, newPod(pod))
		if err != nil {
			id = err.Error()
		}
		result <- id
	}()
	synctest.Wait()
	return result
}

func TestAlwaysResolvesTheTagAfterItsRequest(t *testing.T) {
	for asker := range askers {
		for _, limit := range []int{0, 1} {
			withRig(t, Options{MaxParallelPulls: limit}, func(t *testing.T, r *rig) {
				slow := r.slowFirstPull()
				r.pointTag("sha256:old")
				early := r.beginAlways(asker, "early")
				r.pointTag("sha256:new")
				late := r.beginAlways(asker, "late")
				close(slow)
				equal(t, fmt.Sprintf("images of two %ss, with a limit of %d", asker, limit), []string{<-early, <-late}, []string{"sha256:old", "sha256:new"})
				equal(t, "pulls", len(r.takePulls()), 2)
			})
		}
	}
}

func TestAlwaysSharesAPullThatHasNotBegun(t *testing.T) {
	withRig(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig) {
		slow := r.slowFirstPull()
		r.pointTag("sha256:old")
		early := r.beginAlways("container", "early")
		var queued []<-chan string
		for i := range 20 {
			queued = append(queued, r.beginAlways("container", fmt.Sprint(i)))
		}
		r.pointTag("sha256:new")
		close(slow)
		<-early
		for _, result := range queued {
			equal(t, "image", <-result, "sha256:new")
		}
		equal(t, "pulls", len(r.takePulls()), 2)
	})
}

func TestAlwaysOutrunsAHungPull(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		slow := r.slowFirstPull()
		r.pointTag("sha256:old")
		early := r.beginAlways("container", "early")
		r.pointTag("sha256:new")
		began := time.Now()
		equal(t, "image of the later pod", <-r.beginAlways("container", "late"), "sha256:new")
		equal(t, "its wait", time.Since(began), overlapTime)
		close(slow)
		equal(t, "image of the earlier pod", <-early, "sha256:old")
	})
}

func TestAlwaysAsksAgainIfAnEarlierPullPointedTheTagBack(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		slow := r.slowFirstPull()
		r.pointTag("sha256:old")
		early := r.beginAlways("container", "early")

		// The second pull is answered just after the first has stored its image.
		answers := []string{"sha256:old", "sha256:new"}
		critest.Before(r.runtime, func(context.Context, *runtimeapi.PullImageRequest) error {
			r.pointTag(answers[0])
			answers = answers[1:]
			return nil
		})
		late := r.beginAlways("container", "late")
		close(slow)
		equal(t, "images", []string{<-early, <-late}, []string{"sha256:old", "sha256:new"})
	})
}
