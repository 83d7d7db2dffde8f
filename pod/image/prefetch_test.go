package image

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// podWith has an init container and then app containers, each named as its image is by tagOf.
func podWith(name string, policy v1.PullPolicy, images ...string) *v1.Pod {
	pod := newPod(name)
	for _, image := range images {
		pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: image, Image: tagOf(image), ImagePullPolicy: policy})
	}
	pod.Spec.InitContainers, pod.Spec.Containers = pod.Spec.Containers[:1], pod.Spec.Containers[1:]
	return pod
}

// withPrefetcher runs a test with a manager that is running.
func withPrefetcher(t *testing.T, options Options, test func(*testing.T, *rig, *Prefetcher)) {
	withRig(t, options, func(t *testing.T, r *rig) {
		r.run()
		test(t, r, r.Prefetcher(PrefetchOptions{}))
	})
}

func (r *rig) prepare(p *Prefetcher, pod *v1.Pod) {
	check.Must(r.t, p.PreparePod(r.ctx, nodekit.PodArgs{Pod: pod}))
	synctest.Wait()
}

// turnOf does what the lifecycle does when it is a container's turn, and returns its image's ID or the error.
func (r *rig) turnOf(pod *v1.Pod, c *v1.Container) <-chan string {
	result := make(chan string, 1)
	go func() {
		var options nodekit.ContainerOptions
		if err := r.ConfigureContainer(r.ctx, nodekit.ContainerArgs{Pod: pod, Container: c, Options: &options}); err != nil {
			options.Image.Ref = waitOf(r.t, err).Reason
		}
		result <- options.Image.Ref
	}()
	synctest.Wait()
	return result
}

func (r *rig) takePulled() (images []string) {
	for _, pull := range r.takePulls() {
		images = append(images, pull.GetImage().GetImage())
	}
	return images
}

func tagsOf(names ...string) (tags []string) {
	for _, name := range names {
		tags = append(tags, tagOf(name))
	}
	return tags
}

func TestAbsentImagesArePulledEarlyInTheOrderOfNeed(t *testing.T) {
	withPrefetcher(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig, p *Prefetcher) {
		r.addImage("present", 1)
		pod := podWith("pod", v1.PullIfNotPresent, "init", "present", "never", "app", "app")
		pod.Spec.Containers[1].ImagePullPolicy = v1.PullNever
		pod.Spec.InitContainers[0].VolumeMounts = []v1.VolumeMount{{Name: "data"}}
		for _, name := range []string{"data", "unmounted"} {
			source := v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: tagOf(name)}}
			pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		}
		pulls := r.gatePulls()
		r.prepare(p, pod)
		r.prepare(p, pod)
		equal(t, "pulls within the limit", r.takePulled(), tagsOf("init"))
		close(pulls)
		synctest.Wait()
		equal(t, "the other pulls", r.takePulled(), tagsOf("data", "app"))
		equal(t, "events before any container's turn", r.reasons(), nil)

		<-r.turnOf(pod, &pod.Spec.Containers[2])
		<-r.turnOf(pod, &pod.Spec.Containers[3])
		equal(t, "pulls at the containers' turns", r.takePulled(), nil)
		equal(t, "events", r.reasons(), []string{"Pulling", "Pulled", "Pulled"})
		contains(t, r.said(), "Successfully pulled image", "already present")
	})
}

func TestEarlyPullsRunSideBySideIfTheyMay(t *testing.T) {
	withPrefetcher(t, Options{MaxParallelPulls: 2}, func(t *testing.T, r *rig, p *Prefetcher) {
		r.gatePulls()
		r.prepare(p, podWith("pod", v1.PullIfNotPresent, "a", "b", "c"))
		equal(t, "pulls under way", len(r.takePulls()), 2)
	})
}

func TestOnlyAFewEarlyPullsRunWhereThereIsNoLimit(t *testing.T) {
	withPrefetcher(t, Options{}, func(t *testing.T, r *rig, p *Prefetcher) {
		defer synctest.Wait()
		defer close(r.gatePulls())
		pod := podWith("pod", v1.PullIfNotPresent, "a", "b", "c", "d", "e", "f")
		r.prepare(p, pod)
		equal(t, "pulls under way", len(r.takePulls()), 4)
		r.turnOf(pod, &pod.Spec.Containers[4])
		equal(t, "pulls at a container's turn", r.takePulled(), tagsOf("f"))
	})
}

func TestAnEarlyPullGivesWayToOneThatIsNeeded(t *testing.T) {
	withPrefetcher(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig, p *Prefetcher) {
		pulls := r.gatePulls()
		pod := podWith("pod", v1.PullIfNotPresent, "large")
		r.prepare(p, pod)
		for _, name := range []string{"a", "b", "c"} {
			needed := r.begin(r.ctx, newPod(name), tagOf(name))
			pulls <- struct{}{}
			check.Must(t, <-needed)
			synctest.Wait()
		}
		equal(t, "pulls", r.takePulled(), tagsOf("large", "a", "large", "b", "large", "c"))

		close(pulls)
		contains(t, <-r.turnOf(pod, &pod.Spec.InitContainers[0]), "sha256:")
		equal(t, "pulls at its container's turn", r.takePulled(), tagsOf("large"))
	})
}

func TestAnEarlyPullThatIsNeededKeepsItsSlot(t *testing.T) {
	withPrefetcher(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig, p *Prefetcher) {
		pulls := r.gatePulls()
		pod, critical := podWith("pod", v1.PullIfNotPresent, "init", "app"), newPod("critical")
		critical.Spec.Priority = new(int32(2_000_000_000))
		r.prepare(p, pod)
		r.turnOf(pod, &pod.Spec.InitContainers[0])
		r.begin(r.ctx, newPod("other"), tagOf("needed"))
		r.begin(r.ctx, critical, tagOf("critical"))
		close(pulls)
		synctest.Wait()
		equal(t, "pulls", r.takePulled(), tagsOf("init", "critical", "needed", "app"))
	})
}

func TestAnEarlyPullThatEndsJustAfterTheLookUpIsNotMadeAgain(t *testing.T) {
	withPrefetcher(t, Options{}, func(t *testing.T, r *rig, p *Prefetcher) {
		r.addImage("init", 1)
		pod := podWith("pod", v1.PullIfNotPresent, "init", "app")
		pulls, answer := r.gatePulls(), make(gate)
		r.prepare(p, pod)
		var seen atomic.Bool
		critest.After(r.runtime, func(ctx context.Context, _ *runtimeapi.ImageStatusRequest) error {
			if seen.Swap(true) {
				return nil
			}
			return answer.pass(ctx)
		})
		given := r.turnOf(pod, &pod.Spec.Containers[0])
		close(pulls)
		synctest.Wait()
		close(answer)
		contains(t, <-given, "sha256:")
		equal(t, "pulls", r.takePulled(), tagsOf("app"))
		equal(t, "events", r.reasons(), []string{"Pulling", "Pulled"})
	})
}

func TestLaterImagesWaitForAContainerThatOvertakesItsEarlyPull(t *testing.T) {
	withPrefetcher(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig, p *Prefetcher) {
		earlyLookUp, pulls := make(gate), r.gatePulls()
		var seen atomic.Bool
		critest.Before(r.runtime, func(ctx context.Context, _ *runtimeapi.ImageStatusRequest) error {
			if seen.Swap(true) {
				return nil
			}
			return earlyLookUp.pass(ctx)
		})
		var appLookUps atomic.Int32
		critest.After(r.runtime, func(_ context.Context, request *runtimeapi.ImageStatusRequest) error {
			if request.GetImage().GetImage() == tagOf("app") {
				appLookUps.Add(1)
			}
			return nil
		})
		pod := podWith("pod", v1.PullIfNotPresent, "init", "app")
		r.prepare(p, pod)
		r.turnOf(pod, &pod.Spec.InitContainers[0])
		close(earlyLookUp)
		synctest.Wait()
		equal(t, "look-ups of the later image meanwhile", appLookUps.Load(), 0)
		close(pulls)
		synctest.Wait()
		equal(t, "pulls", r.takePulled(), tagsOf("init", "app"))
	})
}

func TestAnImageThatHasComeMeanwhileIsNotPulledEarly(t *testing.T) {
	withPrefetcher(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig, p *Prefetcher) {
		pulls := r.gatePulls()
		for _, name := range []string{"a", "b"} {
			pod := podWith(name, v1.PullIfNotPresent, "sidecar")
			pod.Namespace = name
			r.prepare(p, pod)
		}
		close(pulls)
		synctest.Wait()
		equal(t, "pulls", r.takePulled(), tagsOf("sidecar"))
	})
}

func TestAlwaysResolvesTheTagAgainAfterAnEarlyPull(t *testing.T) {
	for name, c := range map[string]struct {
		isFirst, isUnderWay bool
		pulls               int
	}{
		"the first container, after the pull":  {isFirst: true, pulls: 2},
		"the first container, during the pull": {isFirst: true, isUnderWay: true, pulls: 1},
		"a later one, after the pull":          {pulls: 2},
		"a later one, during the pull":         {isUnderWay: true, pulls: 2},
	} {
		withPrefetcher(t, Options{}, func(t *testing.T, r *rig, p *Prefetcher) {
			r.addImage("init", 1)
			r.addImage("app", 1)
			pod := podWith("pod", v1.PullAlways, "init", "app")
			container := &pod.Spec.Containers[0]
			if c.isFirst {
				container = &pod.Spec.InitContainers[0]
			}
			container.Image = web
			slow := r.slowFirstPull()
			r.prepare(p, pod)
			if !c.isUnderWay {
				slow <- struct{}{}
				synctest.Wait()
			}
			r.pointTag("sha256:new")
			given := r.turnOf(pod, container)
			close(slow)
			equal(t, name+": has the new image", <-given == "sha256:new", c.pulls == 2)
			equal(t, name+": pulls", len(r.takePulls()), c.pulls)

			equal(t, name+": image at a restart", <-r.turnOf(pod, container), "sha256:new")
			equal(t, name+": pulls for that", len(r.takePulls()), 1)
		})
	}
}

// An init container may be what makes the registry reachable.
func TestAFailedEarlyPullCostsALaterContainerNothing(t *testing.T) {
	withPrefetcher(t, Options{}, func(t *testing.T, r *rig, p *Prefetcher) {
		r.addImage("init", 1)
		pod := podWith("pod", v1.PullIfNotPresent, "init", "app")
		mend := r.failPulls("no route")
		r.prepare(p, pod)
		mend()
		contains(t, <-r.turnOf(pod, &pod.Spec.Containers[0]), "sha256:")
		equal(t, "events", r.reasons(), []string{"Pulling", "Pulled"})
	})
}

func TestOnlyTheFirstContainerTakesAFailureForItsOwn(t *testing.T) {
	for name, c := range map[string]struct {
		isFirst, isUnderWay bool
		pulls               int
	}{
		"the first container, after the pull":  {isFirst: true, pulls: 2},
		"the first container, during the pull": {isFirst: true, isUnderWay: true, pulls: 1},
		"a later one, during the pull":         {isUnderWay: true, pulls: 2},
	} {
		withPrefetcher(t, Options{}, func(t *testing.T, r *rig, p *Prefetcher) {
			pod := podWith("pod", v1.PullIfNotPresent, "init", "app")
			container, present := &pod.Spec.Containers[0], "init"
			if c.isFirst {
				container, present = &pod.Spec.InitContainers[0], "app"
			}
			r.addImage(present, 1)
			critest.Before(r.runtime, func(context.Context, *runtimeapi.PullImageRequest) error {
				time.Sleep(time.Second)
				return errors.New("not found")
			})
			r.prepare(p, pod)
			if !c.isUnderWay {
				time.Sleep(2 * time.Second)
			}
			equal(t, name+": the first answer", <-r.turnOf(pod, container), "ErrImagePull")
			equal(t, name+": the second", <-r.turnOf(pod, container), "ImagePullBackOff")
			equal(t, name+": pulls", len(r.takePulls()), c.pulls)
			equal(t, name+": events", r.reasons(), []string{"Pulling", "Failed", "BackOff"})
		})
	}
}

func TestAnEarlyPullEndsWithTheNeed(t *testing.T) {
	for name, end := range map[string]func(context.Context, *Prefetcher, *v1.Pod) error{
		"the pod ends": func(ctx context.Context, p *Prefetcher, pod *v1.Pod) error {
			return p.ReleasePod(ctx, nodekit.EndArgs{UID: pod.UID})
		},
		"it is deleted": func(ctx context.Context, p *Prefetcher, pod *v1.Pod) error {
			deleted := pod.DeepCopy()
			deleted.DeletionTimestamp = new(metav1.Now())
			return p.UpdatePod(ctx, nodekit.PodArgs{Pod: deleted})
		},
		"its image changes": func(ctx context.Context, p *Prefetcher, pod *v1.Pod) error {
			return p.UpdatePod(ctx, nodekit.PodArgs{Pod: podWith(pod.Name, v1.PullIfNotPresent, "mended")})
		},
	} {
		withPrefetcher(t, Options{MaxParallelPulls: 1}, func(t *testing.T, r *rig, p *Prefetcher) {
			r.gatePulls()
			pod := podWith("pod", v1.PullIfNotPresent, "hangs")
			r.prepare(p, pod)
			r.prepare(p, podWith("next", v1.PullIfNotPresent, "next"))
			check.Must(t, end(r.ctx, p, pod))
			synctest.Wait()
			equal(t, name+": pulls", r.takePulled(), tagsOf("hangs", "next"))
			equal(t, name+": the pod is remembered", r.early.pods[pod.UID] != nil, name != "the pod ends")
		})
	}
}

func TestEarlyPullsWaitForASandboxThatMayShapeThem(t *testing.T) {
	for _, hasClass := range []bool{false, true} {
		withPrefetcher(t, Options{}, func(t *testing.T, r *rig, _ *Prefetcher) {
			p := r.Prefetcher(PrefetchOptions{AwaitSandbox: !hasClass})
			pod := podWith("pod", v1.PullIfNotPresent, "init", "app")
			if hasClass {
				pod.Spec.RuntimeClassName = new("vm")
			}
			r.prepare(p, pod)
			equal(t, "pulls before the sandbox", r.takePulled(), nil)

			check.Must(t, p.ConfigureContainer(r.ctx, nodekit.ContainerArgs{Pod: pod, Sandbox: &nodekit.SandboxOptions{RuntimeHandler: "kata"}}))
			synctest.Wait()
			var handlers []string
			for _, pull := range r.takePulls() {
				handlers = append(handlers, pull.GetImage().GetRuntimeHandler())
			}
			equal(t, "the pulls' handlers", handlers, []string{"kata", "kata"})
		})
	}
}

func TestNothingIsPulledEarlyForAnAdoptedPod(t *testing.T) {
	withPrefetcher(t, Options{}, func(t *testing.T, r *rig, p *Prefetcher) {
		pod := podWith("pod", v1.PullIfNotPresent, "init", "app")
		p.RestorePod(r.ctx, nodekit.RestoreArgs{Pod: pod})
		r.prepare(p, pod)
		equal(t, "pulls", r.takePulled(), nil)
	})
}

func TestAnImageThatWasPulledEarlyIsNotForOtherPods(t *testing.T) {
	options := Options{Secrets: secrets{"own": login("owner")}, RootDir: t.TempDir()}
	withPrefetcher(t, options, func(t *testing.T, r *rig, p *Prefetcher) {
		pod := podWith("pod", v1.PullIfNotPresent, "private")
		pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{{Name: "own"}}
		r.prepare(p, pod)
		equal(t, "who pulled", r.takeUsers(), []string{"owner"})

		r.failPulls("denied")
		other := podWith("other", v1.PullIfNotPresent, "private")
		r.prepare(p, other)
		equal(t, "the other pod's answer", <-r.turnOf(other, &other.Spec.InitContainers[0]), "ErrImagePull")
		contains(t, <-r.turnOf(pod, &pod.Spec.InitContainers[0]), "sha256:")
	})
}

func TestCredentialsAreCheckedAtTheContainersTurn(t *testing.T) {
	logins := secrets{"own": login("owner")}
	withPrefetcher(t, Options{Secrets: logins, RootDir: t.TempDir()}, func(t *testing.T, r *rig, p *Prefetcher) {
		pod := podWith("pod", v1.PullIfNotPresent, "private")
		pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{{Name: "own"}}
		r.prepare(p, pod)
		delete(logins, "own")
		r.failPulls("denied")
		equal(t, "the answer without the Secret", <-r.turnOf(pod, &pod.Spec.InitContainers[0]), "ErrImagePull")
	})
}

func TestAnEarlyPullThatGaveWayMayStillBringItsImage(t *testing.T) {
	options := privateOptions(t)
	options.MaxParallelPulls = 1
	withPrefetcher(t, options, func(t *testing.T, r *rig, p *Prefetcher) {
		pulls := r.gatePulls()
		pod := podWith("pod", v1.PullIfNotPresent, "private")
		pod.Spec.InitContainers[0].Image = web
		pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{{Name: "alice"}}
		r.prepare(p, pod)
		r.begin(r.ctx, newPod("other"), tagOf("needed"))
		r.failPulls("too many requests")
		close(pulls)
		synctest.Wait()

		r.nameWeb(web)
		r.expectUsers("when the runtime has finished the first try alone", webID)
	})
}
