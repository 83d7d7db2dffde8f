package csi

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

type healthEntry = csiapi.VolumeHealth_VolumeHealthEntry

func degraded(reason, message string) *healthEntry {
	return &healthEntry{Status: csiapi.VolumeHealthErrorType_DEGRADED, Reason: reason, Message: message}
}

func (d *fakeDriver) setHealth(entries ...*healthEntry) {
	d.edit(func() { d.health = &csiapi.VolumeHealth{HealthStatuses: entries} })
}

// startWithHealth starts a manager and a driver whose volumes are slow.
func (b *bed) startWithHealth() {
	b.options.VolumeHealth = true
	b.driver.offer(csiapi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH)
	b.driver.setHealth(degraded("Slow", "100%s busy"))
	b.start()
}

func (b *bed) shownHealth(pod *v1.Pod) []v1.PodVolumeHealth {
	status := &v1.PodStatus{Phase: pod.Status.Phase}
	b.AmendStatus(nodekit.StatusArgs{Pod: pod, Status: status})
	return status.VolumeHealth
}

func slowSince(since time.Time, message string) []v1.PodVolumeHealth {
	condition := v1.VolumeHealthCondition{Status: v1.VolumeHealthDegraded, Reason: "Slow", Message: message}
	return []v1.PodVolumeHealth{{Name: "data", HealthConditions: []v1.VolumeHealthCondition{condition}, LastTransitionTime: metav1.NewTime(since)}}
}

func (b *bed) wantHealth(pod *v1.Pod, want []v1.PodVolumeHealth) {
	b.Helper()
	b.equal("volumeHealth", b.shownHealth(pod), want)
}

func TestVolumeFallsIllAndRecovers(t *testing.T) {
	onBed(t, func(b *bed) {
		var wakes atomic.Int32
		b.options.Wake = func(types.UID) { wakes.Add(1) }
		b.startWithHealth()
		pod, claim := newPod("a"), types.NamespacedName{Namespace: "shop", Name: "disk"}
		b.mustPublish(pod, b.newPV("disk", v1.ReadWriteOnce))
		b.equal("claims before an answer", len(b.AbnormalClaims()), 0)

		pass(time.Minute)
		since := time.Now()
		pass(2 * time.Minute)
		b.wantHealth(pod, slowSince(since, "100%s busy"))
		b.equal("claims", b.AbnormalClaims(), map[types.NamespacedName]bool{claim: true})
		b.equal("events", b.events, []string{"VolumeConditionAbnormal: Volume data: 100%s busy"})
		asked, published := last[csiapi.NodeGetVolumeHealthRequest](b.driver, getHealth), b.driver.lastPublish()
		b.equal("request", []string{asked.VolumeId, asked.VolumePublishPath, asked.StagingTargetPath}, []string{"disk", published.TargetPath, published.StagingTargetPath})

		b.driver.setHealth(degraded("Slow", "less busy"))
		pass(time.Minute)
		b.wantHealth(pod, slowSince(since, "less busy"))

		pod = pod.DeepCopy()
		pod.Status.VolumeHealth = b.shownHealth(pod)
		b.driver.setHealth()
		pass(time.Minute)
		b.wantHealth(pod, nil)
		b.equal("claims", b.AbnormalClaims(), map[types.NamespacedName]bool{claim: false})
		b.equal("wakes", wakes.Load(), int32(3))
		b.equal("events", len(b.events), 2)
	})
}

func TestHealthNotInUseCostsNothing(t *testing.T) {
	forEach(t, map[string]bool{"option off": false, "no capability": true}, func(b *bed, option bool) {
		if b.options.VolumeHealth = option; !option {
			b.driver.offer(csiapi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH)
		}
		b.start()
		pod := newPod("a")
		pod.Status.VolumeHealth = slowSince(time.Now(), "stale")
		b.mustPublish(pod, b.newPV("disk", v1.ReadWriteOnce))
		pass(time.Hour)
		b.wantCalls(stage, publish)
		b.wantHealth(pod, nil)
	})
}

func TestFailedHealthCheckChangesNothing(t *testing.T) {
	forEach(t, map[string]func(*fakeDriver){
		"error":        func(d *fakeDriver) { d.answer(getHealth, codes.NotFound) },
		"hang":         func(d *fakeDriver) { d.answer(getHealth, codes.DeadlineExceeded) },
		"blank answer": func(d *fakeDriver) { d.edit(func() { d.health = nil }) },
	}, func(b *bed, fail func(*fakeDriver)) {
		b.startWithHealth()
		pod := newPod("a")
		b.mustPublish(pod, b.newPV("disk", v1.ReadWriteOnce))
		pass(time.Minute)
		since := time.Now()
		fail(b.driver)
		pass(10 * time.Minute)
		b.wantHealth(pod, slowSince(since, "100%s busy"))
	})
}

func TestHungHealthCheckDelaysNothing(t *testing.T) {
	onBed(t, func(b *bed) {
		b.startWithHealth()
		b.driver.answer(getHealth, codes.DeadlineExceeded)
		pv := b.newPV("disk", v1.ReadWriteMany)
		b.mustPublish(newPod("a"), pv)
		b.mustPublish(newPod("b"), pv)
		pass(time.Minute)
		b.wantCalls(stage, publish, publish, getHealth)

		began := time.Now()
		b.mustPublish(newPod("c"), pv)
		for _, pod := range []types.UID{"a", "b", "c"} {
			b.mustUnpublish(pod)
		}
		b.equal("delay", time.Since(began), time.Duration(0))
		b.equal("unstaged", slices.Contains(b.driver.takeCalls(), unstage), true)
		pass(time.Hour)
		b.wantCalls()
	})
}

func TestHealthOfAVolumeThatCannotBeMounted(t *testing.T) {
	forEach(t, map[string]step{"stage": stage, "publish": publish}, func(b *bed, failing step) {
		b.startWithHealth()
		b.driver.answer(failing, codes.Internal)
		pod := newPod("a")
		b.wantError(b.tryPublish(pod, b.newPV("disk", v1.ReadWriteOnce)), string(failing))
		pass(time.Minute)
		b.wantHealth(pod, slowSince(time.Now(), "100%s busy"))
	})
}

func TestHealthOfAVolumeWhoseStagingHangs(t *testing.T) {
	onBed(t, func(b *bed) {
		b.startWithHealth()
		b.driver.answer(stage, codes.DeadlineExceeded)
		pod, began := newPod("a"), time.Now()
		b.wantError(b.tryPublish(pod, b.newPV("disk", v1.ReadWriteOnce)), "has not answered")
		pass(time.Minute)
		b.wantHealth(pod, slowSince(began.Add(time.Minute), "100%s busy"))
	})
}

func TestHealthChecksBackOffForAVolumeThatIsNotFound(t *testing.T) {
	onBed(t, func(b *bed) {
		b.startWithHealth()
		b.driver.answer(getHealth, codes.NotFound)
		b.mustPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce))
		pass(11 * time.Minute) // After 1, 3, 6 and 11 minutes.
		b.wantCalls(stage, publish, getHealth, getHealth, getHealth, getHealth)

		b.driver.answer(getHealth, codes.OK)
		pass(11 * time.Minute) // After 20, 21 and 22.
		b.wantCalls(getHealth, getHealth, getHealth)
	})
}

func TestHealthOutlastsARestartButNotThePod(t *testing.T) {
	onBed(t, func(b *bed) {
		b.startWithHealth()
		pod := newPod("a")
		stored := slowSince(time.Now().Add(-time.Hour), "100%s busy")
		pod.Status.VolumeHealth = stored
		b.wantHealth(pod, stored)
		b.mustPublish(pod, b.newPV("disk", v1.ReadWriteOnce))
		b.wantHealth(pod, stored)
		pass(time.Minute)
		b.wantHealth(pod, stored)
		b.equal("events", b.events, []string{})

		ended := pod.DeepCopy()
		ended.Status.Phase = v1.PodSucceeded
		b.wantHealth(ended, nil)
	})
}

func TestHealthIsShownUnderEachNameOfAClaim(t *testing.T) {
	onBed(t, func(b *bed) {
		b.startWithHealth()
		pod, pv := newPod("a"), b.newPV("disk", v1.ReadWriteOnce)
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "again", VolumeSource: pod.Spec.Volumes[0].VolumeSource})
		b.mustPublish(pod, pv)
		_, err := b.Publish(b.Context(), pod, &pod.Spec.Volumes[1], pv)
		b.must(err)
		pass(time.Minute)
		want := slices.Repeat(slowSince(time.Now(), "100%s busy"), 2)
		want[1].Name = "again"
		b.wantHealth(pod, want)
	})
}

func TestHealthConditionsFitTheAPI(t *testing.T) {
	type row struct {
		entries []*healthEntry
		want    []v1.VolumeHealthCondition
	}
	one := func(reason, message string) []v1.VolumeHealthCondition {
		return []v1.VolumeHealthCondition{{Status: v1.VolumeHealthDegraded, Reason: reason, Message: message}}
	}
	var many row
	for i := range 20 {
		many.entries = append(many.entries, degraded(fmt.Sprint("Path", 29-i), ""))
		many.want = append(many.want, one(fmt.Sprint("Path", 10+i), "")...)
	}
	many.entries = append(many.entries, &healthEntry{Status: csiapi.VolumeHealthErrorType_INACCESSIBLE, Reason: "Gone"})
	many.want = slices.Insert(many.want[:15], 0, v1.VolumeHealthCondition{Status: v1.VolumeHealthInaccessible, Reason: "Gone"})
	for name, c := range map[string]row{
		"too many":       many,
		"repeated":       {[]*healthEntry{degraded("Slow", "first"), degraded("Slow", "second")}, one("Slow", "first")},
		"long message":   {[]*healthEntry{degraded("Slow", strings.Repeat("€", 1000))}, one("Slow", strings.Repeat("€", 341))},
		"long reason":    {[]*healthEntry{degraded(strings.Repeat("A", 257), "slow")}, one("Unspecified", strings.Repeat("A", 257)+": slow")},
		"prose reason":   {[]*healthEntry{degraded("it is slow", "")}, one("Unspecified", "it is slow")},
		"unknown status": {[]*healthEntry{{Status: 99, Reason: "New"}, degraded("Slow", "")}, one("Slow", "")},
		"other statuses": {
			[]*healthEntry{{Status: csiapi.VolumeHealthErrorType_INACCESSIBLE, Reason: "Gone"}, {Status: csiapi.VolumeHealthErrorType_DATA_LOSS, Reason: "Gone"}},
			[]v1.VolumeHealthCondition{{Status: v1.VolumeHealthDataLoss, Reason: "Gone"}, {Status: v1.VolumeHealthInaccessible, Reason: "Gone"}},
		},
	} {
		if got := conditionsOf(&csiapi.VolumeHealth{HealthStatuses: c.entries}); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
