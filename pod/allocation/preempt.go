package allocation

import (
	"cmp"
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	scheduling "k8s.io/component-helpers/scheduling/corev1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

// preemption is how a victim ends. Its own grace period is the shorter.
var preemption = nodekit.Termination{
	Reason: "Preempting", Message: "Preempted in order to admit critical pod", Grace: 24 * time.Hour, Disruption: true,
}

// ChooseVictims implements [nodekit.Preemptor]. It names none for a pod that lacks
// anything but resources.
func (m *Manager) ChooseVictims(_ context.Context, args nodekit.ProposeArgs) []types.UID {
	m.mu.Lock()
	defer m.mu.Unlock()
	f := m.fit(args)
	if f.conflict != nil {
		return nil
	}
	var uids []types.UID
	for _, victim := range chooseVictims(needOf(f.short), f.candidates()) {
		uids = append(uids, victim.desired.UID)
	}
	return uids
}

// Preempt implements [nodekit.Preemptor]. Until the pod is admitted or cleaned up,
// no resize takes the room that it waits for.
func (m *Manager) Preempt(ctx context.Context, args nodekit.PreemptArgs) {
	defer m.lockToDecide()()
	short := m.fit(nodekit.ProposeArgs{Pod: args.Pod}).short
	m.preemptors.put(newEntry(args.Pod, recordOfSpec(args.Pod)))
	noWait, cancel := context.WithCancel(ctx)
	cancel()
	for _, uid := range args.Victims {
		victim := cmp.Or(m.pods.get(uid), m.preemptors.get(uid))
		if victim == nil { // It has ended by itself.
			continue
		}
		if len(short) > 0 {
			m.counts.Preempted[string(short[0].name)]++
		}
		event.Pod(m.opts.Recorder, victim.desired).Warningf(preemption.Reason, "%s", preemption.Message)
		_ = m.control.EndPod(noWait, uid, preemption) // The only error is that of not waiting.
	}
}

// candidates are the neighbours that the pod may preempt.
func (f fit) candidates() []*entry {
	var candidates []*entry
	for other := range f.neighbours {
		if mayPreempt(f.pod, other.desired) {
			candidates = append(candidates, other)
		}
	}
	return candidates
}

// mayPreempt reports whether a critical pod outranks another. A static pod that
// has failed is never replaced, so none is a victim.
func mayPreempt(critical, other *v1.Pod) bool {
	if nodekit.IsStatic(other) {
		return false
	}
	return !nodekit.IsCritical(other) || scheduling.PodPriority(critical) > scheduling.PodPriority(other)
}

// need is how much of each resource is still missing.
type need map[v1.ResourceName]int64

func needOf(short []shortage) need {
	n := need{}
	for _, s := range short {
		n[s.name] = s.missing()
	}
	return n
}

func (n need) isMetBy(victims []*entry) bool { return len(n.without(victims...)) == 0 }

func (n need) without(victims ...*entry) need {
	rest := need{}
	for name, amount := range n {
		for _, victim := range victims {
			amount = max(amount-amountOf(victim.requests, name), 0)
		}
		if amount > 0 {
			rest[name] = amount
		}
	}
	return rest
}

// distance is 0 for a victim that meets the whole need, and grows with what it leaves.
func (n need) distance(victim *entry) (sum float64) {
	for name, rest := range n.without(victim) {
		share := float64(rest) / float64(n[name])
		sum += share * share
	}
	return sum
}

// chooseVictims takes from a class only what all the classes below it can't give.
// It chooses none if all the candidates would not be enough.
func chooseVictims(all need, candidates []*entry) (victims []*entry) {
	if !all.isMetBy(candidates) {
		return nil
	}
	byClass := map[v1.PodQOSClass][]*entry{}
	for _, e := range candidates {
		class := nodekit.QOSClass(e.allocated)
		byClass[class] = append(byClass[class], e)
	}
	classes := [][]*entry{byClass[v1.PodQOSGuaranteed], byClass[v1.PodQOSBurstable], byClass[v1.PodQOSBestEffort]}
	for i, class := range classes {
		for n := all.without(victims...).without(slices.Concat(classes[i+1:]...)...); len(n) > 0; {
			best := slices.MinFunc(class, func(a, b *entry) int {
				return cmp.Or(
					cmp.Compare(n.distance(a), n.distance(b)),
					a.requests.Memory().Cmp(*b.requests.Memory()), a.requests.Cpu().Cmp(*b.requests.Cpu()),
					cmp.Compare(a.desired.UID, b.desired.UID),
				)
			})
			class = slices.DeleteFunc(class, func(e *entry) bool { return e == best })
			victims, n = append(victims, best), n.without(best)
		}
	}
	return victims
}
