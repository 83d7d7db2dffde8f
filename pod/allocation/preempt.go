package allocation

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"

	"github.com/nodekit/nodekit"
)

// mayPreempt reports whether a critical pod outranks another. A static pod that
// has failed is never replaced, so none is a victim.
func mayPreempt(critical, other *v1.Pod) bool {
	return !nodekit.IsStatic(other) && (!nodekit.IsCritical(other) || scheduling.PodPriority(critical) > scheduling.PodPriority(other))
}

// need is how much of each resource is still missing.
type need map[v1.ResourceName]int64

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
func chooseVictims(short []shortage, candidates []*entry) (victims []*entry, enough bool) {
	all := need{}
	for _, s := range short {
		all[s.name] = s.missing()
	}
	if len(all.without(candidates...)) > 0 {
		return nil, false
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
	return victims, true
}
