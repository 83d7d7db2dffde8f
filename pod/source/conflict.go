package source

import (
	"cmp"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// proposal is a manifest that an origin would put in force, and what would come of that.
type proposal struct {
	origin   *origin
	manifest *manifest

	granted, refused []*staticPod
	// reason is why the first of the refused pods is.
	reason error
}

// claim is a proposal's wish for one pod's name and UID.
type claim struct {
	proposal *proposal
	pod      *staticPod
	standing standing
}

// standing ranks claims. The lowest goes first.
type standing int

const (
	hasThePod standing = iota
	hasTheName
	newcomer
	// isBackup gives way to any real manifest, as when a file is put back beside its copy.
	isBackup
)

// resolve gives each pod name and UID to one origin. A pod that another has is left
// out, and the rest of its manifest takes effect, unless that would cost a running pod.
func resolve(origins []*origin) {
	var proposals []*proposal
	for _, o := range slices.SortedFunc(slices.Values(origins), byPrecedence) {
		o.conflict = nil
		if m := cmp.Or(o.wanted, o.inForce); m != nil {
			proposals = append(proposals, &proposal{origin: o, manifest: m})
		}
	}
	for {
		allot(proposals)
		i := slices.IndexFunc(proposals, (*proposal).costsAPod)
		if i < 0 {
			break
		}
		// The origin keeps what it has, which others may have counted on getting.
		p := proposals[i]
		p.origin.conflict = p.conflict()
		p.manifest = p.origin.inForce
	}
	for _, p := range proposals {
		p.origin.inForce, p.origin.granted = p.manifest, p.granted
		p.origin.conflict = cmp.Or(p.origin.conflict, p.conflict())
	}
}

// byPrecedence orders the newcomers for one pod. Files go before the URL, and the shorter
// name before the longer, which is a copy's.
func byPrecedence(a, b *origin) int {
	switch a.source {
	case b.source:
		return cmp.Or(len(a.name)-len(b.name), cmp.Compare(a.name, b.name))
	case nodekit.SourceFile:
		return -1
	default:
		return 1
	}
}

// allot grants or refuses each pod of each proposal.
func allot(proposals []*proposal) {
	var claims []claim
	for _, p := range proposals {
		p.granted, p.refused, p.reason = nil, nil, nil
		claims = append(claims, p.claims()...)
	}
	slices.SortStableFunc(claims, func(a, b claim) int { return cmp.Compare(a.standing, b.standing) })

	names, uids := map[types.NamespacedName]string{}, map[types.UID]string{}
	for _, c := range claims {
		p, name, uid := c.proposal, nameOf(c.pod.pod), c.pod.pod.UID
		if other, taken := names[name]; taken {
			p.refuse(c.pod, fmt.Errorf("metadata.name: pod %s is already described by %s", name, other))
		} else if other, taken := uids[uid]; taken {
			p.refuse(c.pod, fmt.Errorf("metadata.uid: %s is already used by %s", uid, other))
		} else {
			names[name], uids[uid] = p.origin.name, p.origin.name
			p.granted = append(p.granted, c.pod)
		}
	}
}

func (p *proposal) claims() (claims []claim) {
	running := map[types.NamespacedName]types.UID{}
	for _, old := range p.origin.granted {
		running[nameOf(old.pod)] = old.pod.UID
	}
	for _, next := range p.manifest.pods {
		switch uid := running[nameOf(next.pod)]; {
		case p.origin.stray:
			claims = append(claims, claim{p, next, isBackup})
		case uid == next.pod.UID:
			claims = append(claims, claim{p, next, hasThePod})
		case uid == "":
			claims = append(claims, claim{p, next, newcomer})
		default:
			claims = append(claims, claim{p, next, hasTheName})
		}
	}
	return claims
}

func (p *proposal) refuse(pod *staticPod, reason error) {
	p.refused = append(p.refused, pod)
	p.reason = cmp.Or(p.reason, reason)
}

// costsAPod reports whether a change gives up a running pod, and asks for one that it
// can't have. That is how a pod looks that was given another's name or UID by mistake.
func (p *proposal) costsAPod() bool {
	if p.manifest == p.origin.inForce {
		return false
	}
	if namesOf(p.granted).IsSuperset(namesOf(p.origin.granted)) {
		return false
	}
	// A conflict that was there before has nothing to do with this change.
	return !namesOf(p.origin.withheld()).IsSuperset(namesOf(p.refused))
}

func (p *proposal) conflict() error {
	if len(p.refused) > 1 {
		return fmt.Errorf("%w; and %d more", p.reason, len(p.refused)-1)
	}
	return p.reason
}
