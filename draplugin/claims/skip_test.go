package claims

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

type skipList = []resourcev1.SkipNodeOperation

const (
	skipAll       = resourcev1.SkipNodeOperationAll
	skipPrepare   = resourcev1.SkipNodeOperationNodePrepareResources
	skipUnprepare = resourcev1.SkipNodeOperationNodeUnprepareResources
)

// skip gives the claim's devices their lists, in order.
func skip(claim *resourcev1.ResourceClaim, lists ...skipList) {
	for i, list := range lists {
		claim.Status.Allocation.Devices.Results[i].SkipNodeOperations = list
	}
}

func TestCallIsSkippedOnlyIfEveryDeviceSkipsIt(t *testing.T) {
	both := []string{"gpu prepare x", "gpu unprepare x"}
	for name, test := range map[string]struct {
		first, second skipList
		want          []string
	}{
		"all":              {skipList{"Later", skipAll}, skipList{skipPrepare, skipUnprepare}, nil},
		"unprepare":        {skipList{skipUnprepare}, skipList{skipAll}, both[:1]},
		"one device":       {nil, skipList{skipAll}, both},
		"an unknown value": {skipList{"Later"}, skipList{"Later"}, both},
		"prepare alone":    {skipList{skipPrepare}, skipList{skipPrepare}, both},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			skip(r.claim("x", "gpu:g0:a", "gpu:g1:a"), test.first, test.second)
			check.Must(t, r.preparePod(r.newPod("pod", "x")))
			check.Must(t, r.release("pod"))
			r.expectCalls(test.want...)
			equal(t, "pods in memory", r.leftovers(), nil)
		})
	}
}

func TestDriverThatIsSparedBothCallsNeedNotRun(t *testing.T) {
	r := newRig(t)
	r.absent["fabric"] = true
	skip(r.claim("x", "fabric:f0:a", "gpu:g0:a"), skipList{skipAll})
	skip(r.claim("y", "fabric:f1:a"), skipList{skipAll})
	pod := r.newPod("pod", "x", "y")
	check.Must(t, r.preparePod(pod))
	r.expectDevices(pod, "cdi=g0")

	// Kubelet 1.34 needs a record of each claim, and unprepares every driver in it.
	records, _, err := r.file.read()
	check.Must(t, err)
	equal(t, "drivers on record", []int{len(records[0].DriverState), len(records[1].DriverState)}, []int{1, 0})

	r.restart(pod) // The node has rebooted.
	check.Must(t, r.preparePod(pod))
	r.expectDevices(pod, "cdi=g0")
	check.Must(t, r.release("pod"))
	r.expectCalls("gpu prepare x", "gpu prepare x", "gpu unprepare x")
	r.expectNothingLeft()
}

func TestSkippedUnprepareIsRemembered(t *testing.T) {
	r := newRig(t)
	skip(r.claim("x", "gpu:g0:a", "nic:n0:a"), skipList{skipUnprepare})
	check.Must(t, r.preparePod(r.newPod("pod", "x")))
	r.expectCalls("gpu prepare x", "nic prepare x")

	r.absent["gpu"] = true
	delete(r.objects, "x")
	r.restart()
	check.Must(t, r.release("pod"))
	r.expectCalls("nic unprepare x")
}

func TestRecordWithoutSkipsLearnsThemFromTheClaim(t *testing.T) {
	r := newRig(t)
	claim := r.claim("x", "fabric:f0:a", "gpu:g0:a")
	pod := r.newPod("pod", "x")
	check.Must(t, r.preparePod(pod)) // As a kubelet that does not know the field.
	r.expectCalls("fabric prepare x", "gpu prepare x")

	skip(claim, skipList{skipAll}, skipList{skipUnprepare})
	r.absent["fabric"] = true
	r.restart(pod)
	check.Must(t, r.preparePod(pod))
	r.restart()
	check.Must(t, r.release("pod"))
	r.expectCalls("gpu prepare x")
}

func TestClaimAllocatedAnewWithSkipsIsUnpreparedFirst(t *testing.T) {
	r := newRig(t)
	r.claim("x", "gpu:g0:a", "gpu:g1:a")
	check.Must(t, r.preparePod(r.newPod("old", "x")))
	skip(r.claim("x", "gpu:g0:a", "gpu:g1:a"), skipList{skipUnprepare}, skipList{skipUnprepare})
	fails(t, r.preparePod(r.newPod("new", "x")), "is not yet unprepared")
}

func TestReleaseWithoutUnprepareStillWaitsForThePrepare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		skip(r.claim("x", "gpu:g0:a"), skipList{skipUnprepare})
		pod := r.newPod("pod", "x")
		resume := r.hold("prepare")
		ctx, cancel := context.WithCancel(t.Context())
		preparing := inBackground(func() error { return r.PreparePod(ctx, nodekit.PodArgs{Pod: pod}) })
		cancel()
		if err := <-preparing; !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		released := inBackground(func() error { return r.release("pod") })
		equal(t, "releases that ended during the call", len(released), 0)
		resume()
		check.Must(t, <-released)
		r.expectCalls("gpu prepare x")
	})
}
