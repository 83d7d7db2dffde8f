package image

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// fill makes the image filesystem 1000 bytes large, with so many used.
func (r *rig) fill(used uint64) {
	r.space = func(string) (uint64, uint64, error) { return 1000, 1000 - used, nil }
}

// use has a pod take an image, and returns a function that ends the pod.
func (r *rig) use(name string) (cleanUp func()) {
	pod := newPod("user of " + name)
	_, err := r.configure(r.ctx, pod, tagOf(name), v1.PullNever)
	check.Must(r.t, err)
	return func() { check.Must(r.t, r.CleanUpPod(r.ctx, nodekit.EndArgs{UID: pod.UID})) }
}

// addContainer adds one that the manager knows nothing of, as after a restart.
func (r *rig) addContainer(image string, state runtimeapi.ContainerState, mounts ...*runtimeapi.Mount) {
	sandbox := r.runtime.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "default", Name: image, Uid: image},
	}, runtimeapi.PodSandboxState_SANDBOX_READY)
	r.runtime.AddContainer(sandbox, &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "main"}, Image: &runtimeapi.ImageSpec{Image: image}, Mounts: mounts,
	}, state)
}

func (r *rig) expectFreed(collect func(context.Context) (uint64, error), want uint64, left ...string) {
	r.t.Helper()
	freed, err := collect(r.ctx)
	check.Must(r.t, err)
	equal(r.t, "bytes freed", freed, want)
	equal(r.t, "images left", r.images(), left)
}

func TestThresholdsRemoveTheLeastRecentlyUsed(t *testing.T) {
	withRig(t, Options{GC: GCPolicy{HighPercent: 85, LowPercent: 70}}, func(_ *testing.T, r *rig) {
		for _, name := range []string{"c", "a", "b"} {
			r.addImage(name, 100)
			r.use(name)()
			time.Sleep(time.Minute)
		}
		r.addImage("never-used", 100)
		r.fill(840)
		r.expectFreed(r.collectGarbage, 0, "a", "b", "c", "never-used")
		r.fill(850)
		r.expectFreed(r.collectGarbage, 200, "a", "b")
	})
}

func TestZeroPolicyAndFullThresholdRemoveNothing(t *testing.T) {
	for _, policy := range []GCPolicy{{}, {HighPercent: 100, LowPercent: 80}} {
		r := newRig(t, Options{GC: policy})
		r.addImage("unused", 100)
		r.fill(1000)
		r.expectFreed(r.collectGarbage, 0, "unused")
		r.expectFreed(r.ReclaimUnused, 100)
	}
}

func TestAges(t *testing.T) {
	withRig(t, Options{GC: GCPolicy{MinAge: 2 * time.Minute, MaxAge: time.Hour}}, func(t *testing.T, r *rig) {
		r.addImage("idle", 1)
		r.addImage("busy", 1)
		cleanUp := r.use("busy")
		r.run()
		r.expectFreed(r.ReclaimUnused, 0, "busy", "idle")
		time.Sleep(59 * time.Minute)
		equal(t, "images before an hour", r.images(), []string{"busy", "idle"})
		time.Sleep(10 * time.Minute)
		equal(t, "images after an hour", r.images(), []string{"busy"})
		cleanUp()
		time.Sleep(59 * time.Minute)
		equal(t, "images an hour after the last use", r.images(), []string{"busy"})
		time.Sleep(10 * time.Minute)
		equal(t, "images after that", r.images(), nil)
		equal(t, "removals", r.Removals(), map[string]uint64{"age": 2, "space": 0})
	})
}

func TestWhatIsNeededStays(t *testing.T) {
	for _, legacy := range []bool{false, true} {
		withRig(t, Options{SandboxImage: tagOf("sandbox")}, func(t *testing.T, r *rig) {
			r.runtime.SetLegacy(legacy)
			for _, name := range []string{"exited", "given", "mounted", "retagged", "sandbox", "unused", "volume"} {
				r.addImage(name, 1)
			}
			r.runtime.AddImage(&runtimeapi.Image{Id: "sha256:pinned", Pinned: true})
			r.addContainer("sha256:exited", runtimeapi.ContainerState_CONTAINER_EXITED)
			r.addContainer(tagOf("retagged"), runtimeapi.ContainerState_CONTAINER_RUNNING, &runtimeapi.Mount{Image: &runtimeapi.ImageSpec{Image: "sha256:mounted"}})
			r.runtime.AddImage(&runtimeapi.Image{Id: "sha256:takes-the-tag", RepoTags: []string{tagOf("retagged")}, Size: 1})
			cleanUp := r.use("given")
			_, err := r.EnsureImage(r.ctx, newPod("user of given"), v1.ImageVolumeSource{Reference: tagOf("volume"), PullPolicy: v1.PullNever}, nil)
			check.Must(t, err)

			time.Sleep(time.Second)
			r.expectFreed(r.ReclaimUnused, 2, "exited", "given", "mounted", "pinned", "retagged", "sandbox", "volume")
			cleanUp()
			time.Sleep(time.Second)
			r.expectFreed(r.ReclaimUnused, 2, "exited", "mounted", "pinned", "retagged", "sandbox")
		})
	}
}

func TestContainerWhoseStatusHangsStopsNoCollection(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		r.addImage("mounted", 1)
		r.addImage("running", 1)
		r.addContainer("sha256:running", runtimeapi.ContainerState_CONTAINER_RUNNING, &runtimeapi.Mount{Image: &runtimeapi.ImageSpec{Image: "sha256:mounted"}})
		r.expectFreed(r.ReclaimUnused, 0, "mounted", "running")

		critest.Before(r.runtime, func(ctx context.Context, _ *runtimeapi.ContainerStatusRequest) error { return critest.Hang(ctx) })
		r.addImage("unused", 1)
		time.Sleep(time.Second)
		r.expectFreed(r.ReclaimUnused, 1, "mounted", "running")
	})
}

// reclaimSlowly starts a collection, which stops in its first removal until the gate opens.
func (r *rig) reclaimSlowly() (gate, <-chan error) {
	removals, result := make(gate), make(chan error, 1)
	critest.Before(r.runtime, func(ctx context.Context, _ *runtimeapi.RemoveImageRequest) error { return removals.pass(ctx) })
	go func() {
		_, err := r.ReclaimUnused(r.ctx)
		result <- err
	}()
	synctest.Wait()
	return removals, result
}

// kubernetes/kubernetes#123631
func TestImageTakenAfterItWasListedAsUnusedStays(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		for _, name := range []string{"a", "being-pulled", "taken", "unused"} {
			r.addImage(name, 1)
		}
		removals, collected := r.reclaimSlowly()
		r.use("taken")
		pulls := r.gatePulls()
		pulled := r.begin(r.ctx, newPod("pod"), tagOf("being-pulled"))
		close(removals)
		check.Must(t, <-collected)
		equal(t, "images", r.images(), []string{"being-pulled", "taken"})
		close(pulls)
		check.Must(t, <-pulled)
	})
}

func TestPodWaitsOutARemovalAndPullsAnew(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		r.addImage("doomed", 1)
		removals, collected := r.reclaimSlowly()
		time.AfterFunc(time.Second, func() { close(removals) })
		image, err := r.configure(r.ctx, newPod("pod"), tagOf("doomed"), v1.PullIfNotPresent)
		check.Must(t, errors.Join(err, <-collected))
		equal(t, "pulls", len(r.takePulls()), 1)
		equal(t, "images", r.images(), []string{strings.TrimPrefix(image.Ref, "sha256:")})
	})
}

func TestWaitForAnotherCollectionCanBeCancelled(t *testing.T) {
	withRig(t, Options{}, func(t *testing.T, r *rig) {
		r.addImage("slow", 1)
		removals, collected := r.reclaimSlowly()
		ctx, cancel := context.WithTimeout(r.ctx, time.Second)
		defer cancel()
		if _, err := r.collectGarbage(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want the context's error", err)
		}
		close(removals)
		check.Must(t, <-collected)
	})
}

func TestBytesFreedAreReportedWithAFailure(t *testing.T) {
	r := newRig(t, Options{GC: GCPolicy{HighPercent: 85, LowPercent: 50}})
	r.fill(900)
	critest.Before(r.runtime, func(_ context.Context, request *runtimeapi.RemoveImageRequest) error {
		if request.GetImage().GetImage() == "sha256:stuck" {
			return errors.New("device is busy")
		}
		return nil
	})
	r.addImage("stuck", 500)
	for _, collect := range []func(context.Context) (uint64, error){r.collectGarbage, r.ReclaimUnused} {
		r.addImage("a", 10)
		r.addImage("z", 20)
		freed, err := collect(r.ctx)
		equal(t, "bytes freed", freed, 30)
		contains(t, err, "sha256:stuck", "device is busy")
	}
	equal(t, "events", r.reasons(), []string{"FreeDiskSpaceFailed"})
	contains(t, r.said(), "needs 400 bytes freed, and only 30")
}

func TestNothingIsRemovedOnAnIncompleteList(t *testing.T) {
	withRig(t, Options{GC: GCPolicy{MaxAge: time.Second}}, func(t *testing.T, r *rig) {
		r.addImage("maybe-used", 1)
		critest.Before(r.runtime, func(context.Context, *runtimeapi.StreamContainersRequest) error { return errors.New("store is locked") })
		r.run()
		equal(t, "events after one failure", r.reasons(), nil)
		time.Sleep(defaultGCInterval + time.Second)
		equal(t, "events after two", r.reasons(), []string{"ImageGCFailed"})
		equal(t, "images", r.images(), []string{"maybe-used"})
	})
}

func TestAgeCountsWhenTheFilesystemCannotBeMeasured(t *testing.T) {
	withRig(t, Options{GC: GCPolicy{HighPercent: 85, MaxAge: time.Minute}}, func(t *testing.T, r *rig) {
		r.runtime.SetImageFsInfo(&runtimeapi.ImageFsInfoResponse{ImageFilesystems: []*runtimeapi.FilesystemUsage{{
			FsId: &runtimeapi.FilesystemIdentifier{Mountpoint: t.TempDir() + "/absent"},
		}}})
		r.addImage("old", 7)
		r.use("old")()
		time.Sleep(time.Hour)
		freed, err := r.collectGarbage(r.ctx)
		equal(t, "bytes freed", freed, 7)
		contains(t, err, "/absent")
	})
}
