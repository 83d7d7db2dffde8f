package memorymanager

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/numa"
	"github.com/nodekit/nodekit/internal/podspec"
)

// isPinned reports whether the Static policy places a pod's memory.
func isPinned(pod *v1.Pod) bool {
	return nodekit.QOSClass(pod) == v1.PodQOSGuaranteed && !resourcehelper.IsPodLevelResourcesSet(pod)
}

func requestOf(c *v1.Container) amounts {
	request := amounts{}
	for kind, quantity := range podspec.Requests(c) {
		if isMemory(kind) && quantity.Sign() > 0 {
			request[kind] = maxBytes
			if quantity.CmpInt64(maxBytes) < 0 {
				request[kind] = quantity.Value()
			}
		}
	}
	return request
}

// requestOfPod is the most that a pod's containers need at one time.
func requestOfPod(pod *v1.Pod) amounts {
	request := amounts{}
	for c := range podspec.All(pod) {
		for kind := range requestOf(c.Container) {
			request[kind] = podspec.Peak(pod, func(c *v1.Container) int64 { return requestOf(c)[kind] })
		}
	}
	return request
}

// placement works out the grants of one pod.
type placement struct {
	// others has every pod but this one.
	others ledger
	pod    *v1.Pod
	grants grants
}

func (l ledger) placementOf(pod *v1.Pod) *placement {
	p := &placement{others: l.with(pod.UID, nil), pod: pod, grants: grants{}}
	for name, g := range l.pods[pod.UID] {
		p.grants[name] = grant{g.nodes, maps.Clone(g.bytes)}
	}
	return p
}

func (p *placement) usage() usage { return p.others.with(p.pod.UID, p.grants).usage() }

// lenders returns the grants of the pod's init containers on just these nodes.
func (p *placement) lenders(nodes nodekit.NUMANodes) (found []grant) {
	for c := range podspec.All(p.pod) {
		if g, ok := p.grants[c.Name]; ok && c.Kind == podspec.Init && g.nodes == nodes {
			found = append(found, g)
		}
	}
	return found
}

// fits reports whether a request can be had on just these nodes.
func (p *placement) fits(u usage, request amounts, nodes nodekit.NUMANodes) bool {
	for kind, bytes := range request {
		for _, lender := range p.lenders(nodes) {
			bytes -= lender.bytes[kind]
		}
		if bytes > u.freeOn(nodes, kind) {
			return false
		}
	}
	return u.mayServeTogether(nodes)
}

// hint describes the sets of nodes on which a request fits, and which include the given ones.
func (p *placement) hint(u usage, request amounts, including nodekit.NUMANodes) nodekit.NUMAHint {
	m := p.others.machine
	hint := nodekit.NUMAHint{Resource: v1.ResourceMemory}
	for _, kind := range request.kinds() {
		need := nodekit.NUMANeed{Amount: request[kind]}
		for node := range m.nodes.All() {
			need.Supply = append(need.Supply, nodekit.NUMASupply{Nodes: nodekit.NUMANode(node), Free: u.free[node][kind], Total: m.allocatable(node, kind)})
		}
		hint.Needs = append(hint.Needs, need)
	}
	for node := range including.All() {
		hint.Near = append(hint.Near, nodekit.NUMANode(node))
	}
	for _, group := range slices.Compact(slices.Sorted(maps.Values(u.groups))) {
		hint.Excluded |= group
		if including&^group == 0 && p.fits(u, request, group) {
			hint.Groups = append(hint.Groups, group)
		}
	}
	return hint
}

// hintToStay describes the one set of nodes that holds a request already. As by the kubelet
// it is preferred however wide it is, so each of its nodes is given as having an equal part.
func (p *placement) hintToStay(request amounts, held nodekit.NUMANodes) nodekit.NUMAHint {
	count := int64(held.Count())
	part := max(request[v1.ResourceMemory]/count, 1)
	need := nodekit.NUMANeed{Amount: part * count}
	for node := range held.All() {
		need.Supply = append(need.Supply, nodekit.NUMASupply{Nodes: nodekit.NUMANode(node), Free: part, Total: part})
	}
	return nodekit.NUMAHint{Resource: v1.ResourceMemory, Needs: []nodekit.NUMANeed{need}, Excluded: p.others.machine.nodes, Groups: []nodekit.NUMANodes{held}}
}

// hintsFor returns a hint for each kind of memory in a request, all for the same sets. Like
// the kubelet it has none if the request fits nowhere, and leaves the refusal to serve.
func (p *placement) hintsFor(request amounts) (hints []nodekit.NUMAHint) {
	common := p.hint(p.usage(), request, 0)
	if p.chooser().Narrowest(common).Nodes == 0 {
		return nil
	}
	for i, kind := range request.kinds() {
		hint := common
		hint.Resource, hint.Needs = kind, slices.Clone(common.Needs)
		hint.Needs[0], hint.Needs[i] = hint.Needs[i], hint.Needs[0] // A message tells of the first.
		hints = append(hints, hint)
	}
	return hints
}

func (p *placement) chooser() *numa.Chooser { return &numa.Chooser{Nodes: p.others.machine.nodes} }

// serveAll gives a grant to each container that has an affinity and lacks one.
func (p *placement) serveAll(affinityOf func(podspec.Container) (nodekit.NUMAAffinity, bool)) *nodekit.RefusalError {
	for c := range podspec.All(p.pod) {
		if _, served := p.grants[c.Name]; served || c.Kind == podspec.Ephemeral {
			continue
		}
		if affinity, ok := affinityOf(c); ok {
			if refusal := p.serve(c, affinity); refusal != nil {
				return refusal
			}
		}
	}
	return nil
}

// serve places a container on its affinity, or on the fewest nodes that include it and have room.
func (p *placement) serve(c podspec.Container, affinity nodekit.NUMAAffinity) *nodekit.RefusalError {
	u, request, nodes := p.usage(), requestOf(c.Container), affinity.Nodes&p.others.machine.nodes
	if nodes == 0 || !p.fits(u, request, nodes) {
		wider := p.chooser().Narrowest(p.hint(u, request, nodes))
		switch {
		case wider.Nodes == 0:
			return p.refuse(c, u, "no NUMA nodes that may serve it together have that free")
		case affinity.Preferred && !wider.Preferred:
			return p.refuse(c, u, "it would have to span more NUMA nodes than its size calls for")
		}
		nodes = wider.Nodes
	}
	for kind, bytes := range request {
		for _, lender := range p.lenders(nodes) {
			if part := min(bytes, lender.bytes[kind]); part > 0 {
				lender.bytes[kind] -= part
				bytes -= part
			}
		}
	}
	p.grants[c.Name] = grant{nodes, request}
	return nil
}

func (p *placement) refuse(c podspec.Container, u usage, why string) *nodekit.RefusalError {
	request := requestOf(c.Container)
	describe := func(bytesOf func(v1.ResourceName) int64) string {
		var parts []string
		for _, kind := range request.kinds() {
			parts = append(parts, formatBytes(bytesOf(kind))+" of "+string(kind))
		}
		return strings.Join(parts, " and ")
	}
	var places []string
	for node := range p.others.machine.nodes.All() {
		group, inUse := u.groups[node]
		if !inUse {
			group = nodekit.NUMANode(node)
		}
		place := fmt.Sprintf("%s on node %s", describe(func(kind v1.ResourceName) int64 { return u.freeOn(group, kind) }), group)
		if inUse {
			place += " (in use)"
		}
		if !slices.Contains(places, place) {
			places = append(places, place)
		}
	}
	const maxPlaces = 8
	return &nodekit.RefusalError{Reason: "UnexpectedAdmissionError", Message: fmt.Sprintf("spec.%s[%d] (%s) asks for %s, but %s. Free: %s",
		c.Kind.Field(), c.Index, c.Name, describe(func(kind v1.ResourceName) int64 { return request[kind] }), why, strings.Join(places[:min(len(places), maxPlaces)], ", "))}
}
