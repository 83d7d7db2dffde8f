package allocation_test

import (
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"
)

// claiming gives container a the amounts through a claim.
func claiming(pod *v1.Pod, amounts string) *v1.Pod {
	status := v1.NodeAllocatableResourceClaimStatus{ResourceClaimName: "claim", Containers: []string{"a"}}
	for name, amount := range list(amounts) {
		status.Mapping = append(status.Mapping, v1.NodeAllocatableMappedResources{Name: name, Quantity: &amount})
	}
	pod.Status.NodeAllocatableResourceClaimStatuses = []v1.NodeAllocatableResourceClaimStatus{status}
	return pod
}

func TestClaimedResourcesAreCharged(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(claiming(newPod("first", "cpu=1"), "cpu=2"), claiming(newPod("second", "cpu=1"), "cpu=1"))
		r.want("first", "Running 1/1/0#0")
		r.want("second", "Failed OutOfcpu")
		r.start()
		r.create(newPod("large", "cpu=2"), newPod("small", "cpu=1"))
		r.want("large", "Failed OutOfcpu")
		r.want("small", "Running 1/1/0#0")
	})
}

func TestClaimsInAStatusAreNotAddedAgain(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(claiming(newPod("p", "cpu=1 memory=100Mi"), "memory=1Gi"))
		r.resize("p", "cpu=1 memory=3500Mi")
		const waiting = "Running Pending Infeasible 1/1/1124Mi#0"
		r.want("p", waiting)
		r.stop()
		r.must(os.Remove(r.stateFile()))
		r.start()
		r.want("p", waiting)

		// The pod is back at what it was granted, so there is nothing to apply.
		r.takeWrites()
		r.resize("p", "cpu=1 memory=100Mi")
		r.want("p", "Running 1/1/1124Mi#0")
		if writes := r.takeWrites(); writes != "" {
			r.Errorf("the writes are %q", writes)
		}
	})
}

func TestLimitWithAClaimIsNotLoweredToItsUsage(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(claiming(newPod("p", "cpu=1 memory=200Mi"), "memory=1Gi"))
		r.usage.Store(1124 << 20)
		r.resize("p", "cpu=1 memory=100Mi")
		r.want("p", "Running InProgress Error 1/1/1224Mi#0")
	})
}
