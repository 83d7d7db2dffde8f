package cpumanager

import (
	"errors"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
)

// ledger says who has which CPUs. It does no I/O.
type ledger struct {
	policy   Policy
	topology *Topology
	// affinity may be nil.
	affinity func(types.UID, string) nodekit.NUMAAffinity
	pools    Pools
	pods     map[types.UID]*account
	// held is the union of all assignments, and shared is pools.Shared without it.
	held, shared cpuset.CPUSet
	// revision rises whenever some container's CPUs may have changed.
	revision uint64
}

// account is a pod's part of the ledger.
type account struct {
	// pod is nil while only the state file tells of it.
	pod      *v1.Pod
	assigned assignment
	// revoked is what containers had to give up, until that has been reported.
	revoked assignment
	// demoted are the containers that share now, but may have been started without a quota.
	demoted map[string]bool
	// short is set while a container lacks the CPUs that the policy wants for it.
	short bool
	// opened is the revision from which on the pod's containers have been created.
	opened uint64
}

// isUnclaimed reports whether the pod holds CPUs, but was neither admitted nor restored.
func (a *account) isUnclaimed() bool { return a.pod == nil && len(a.assigned) > 0 }

// isWanting reports whether the pod is known, and lacks CPUs.
func (a *account) isWanting() bool { return a.pod != nil && (a.short || len(a.revoked) > 0) }

func (l *ledger) account(uid types.UID) *account {
	if l.pods[uid] == nil {
		l.pods[uid] = &account{revoked: assignment{}, demoted: map[string]bool{}}
	}
	return l.pods[uid]
}

// setTopology divides the machine anew. Call revokeInvalid next.
func (l *ledger) setTopology(t *Topology) error {
	pools, err := l.policy.Pools(t)
	if err != nil {
		return err
	}
	pools = Pools{Shared: pools.Shared.Intersection(t.online), Assignable: pools.Assignable.Intersection(t.online)}
	if pools.Shared.IsEmpty() && !pools.Assignable.IsEmpty() {
		return errors.New("the policy would assign CPUs, but leaves none to share")
	}
	l.topology, l.pools = t, pools
	l.recount()
	return nil
}

// confines reports whether containers are kept to certain CPUs at all.
func (l *ledger) confines() bool { return !l.pools.Shared.IsEmpty() }

// revokeInvalid takes away each container's CPUs if any is offline, reserved,
// another pod's, or the last to be shared. It returns what it took.
func (l *ledger) revokeInvalid() map[types.UID]assignment {
	taken := map[types.UID]assignment{}
	free, shared := l.pools.Assignable, l.pools.Shared
	for _, uid := range slices.Sorted(maps.Keys(l.pods)) {
		a, kept, invalid := l.pods[uid], assignment{}, assignment{}
		for _, name := range slices.Sorted(maps.Keys(a.assigned)) {
			if cpus := a.assigned[name]; cpus.IsSubsetOf(free) && !shared.IsSubsetOf(cpus) {
				kept[name], shared = cpus, shared.Difference(cpus)
			} else {
				invalid[name] = cpus
			}
		}
		if len(kept) > 0 {
			free = free.Difference(kept.all())
		}
		if len(invalid) > 0 {
			a.assigned, taken[uid] = kept, invalid
			maps.Copy(a.revoked, invalid)
		}
	}
	l.recount()
	return taken
}

// propose returns the best assignment for a pod, and why it falls short if it does.
func (l *ledger) propose(pod *v1.Pod) (assignment, *nodekit.RefusalError) {
	var current assignment
	if a := l.pods[pod.UID]; a != nil {
		current = a.assigned
	}
	if !l.wants(pod) {
		return nil, nil
	}
	p := l.placementOf(pod)
	p.place(current)
	return p.assigned, p.refusal
}

// placementOf begins to place a pod on what the others leave.
func (l *ledger) placementOf(pod *v1.Pod) *placement {
	var own cpuset.CPUSet
	if a := l.pods[pod.UID]; a != nil {
		own = a.assigned.all()
	}
	pools := Pools{Shared: union(l.shared, own.Intersection(l.pools.Shared)), Assignable: union(minus(l.pools.Assignable, l.held), own)}
	return &placement{policy: l.policy, topology: l.topology, affinity: l.affinity, pools: pools, pod: pod}
}

// wants reports whether the policy has exclusive CPUs for any of a pod's containers.
func (l *ledger) wants(pod *v1.Pod) bool {
	for _, containers := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			if l.policy.Demand(pod, &containers[i]) > 0 {
				return true
			}
		}
	}
	return false
}

// assign replaces a pod's assignment, and reports whether that changed anything.
func (l *ledger) assign(a *account, assigned assignment) bool {
	if maps.EqualFunc(a.assigned, assigned, same) {
		return false
	}
	a.assigned = assigned
	l.recount()
	return true
}

func (l *ledger) recount() {
	var sets []cpuset.CPUSet
	for _, a := range l.pods {
		for _, cpus := range a.assigned {
			sets = append(sets, cpus)
		}
	}
	l.held = union(sets...)
	l.shared = l.pools.Shared.Difference(l.held)
	l.revision++
}

// exclusive returns a container's own CPUs, which may be none.
func (l *ledger) exclusive(uid types.UID, container string) cpuset.CPUSet {
	if a := l.pods[uid]; a != nil && !a.assigned[container].IsEmpty() {
		return a.assigned[container]
	}
	return cpuset.New()
}

// find returns the pods that pass a test, in order.
func (l *ledger) find(test func(*account) bool) []types.UID {
	var uids []types.UID
	for uid, a := range l.pods {
		if test(a) {
			uids = append(uids, uid)
		}
	}
	slices.Sort(uids)
	return uids
}

func (l *ledger) checkpoint() checkpoint {
	c := checkpoint{policy: l.policy.Name(), shared: l.shared, pods: map[types.UID]assignment{}}
	for uid, a := range l.pods {
		if len(a.assigned) > 0 {
			c.pods[uid] = a.assigned
		}
	}
	return c
}
