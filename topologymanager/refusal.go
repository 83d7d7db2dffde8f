package topologymanager

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit"
)

// maxPlaces keeps a message short on a large machine.
const maxPlaces = 8

// refusal begins with the kubelet's message, which alerts look for.
func (m *Manager) refusal(what string, hints []nodekit.NUMAHint) *nodekit.RefusalError {
	var parts []string
	for _, hint := range hints {
		parts = append(parts, m.explain(hint))
	}
	return &nodekit.RefusalError{
		Reason: "TopologyAffinityError",
		Message: fmt.Sprintf("Resources cannot be allocated with Topology locality: under the policy %s, no NUMA nodes suit all that %s asks for. %s",
			m.policy, what, strings.Join(parts, ". ")),
	}
}

// explain says what one resource needs, and what is where.
func (m *Manager) explain(hint nodekit.NUMAHint) string {
	ideal := m.chooser.IdealSize(hint)
	var verdict string
	switch narrowest := m.chooser.Narrowest(hint); {
	case narrowest.Nodes == 0:
		verdict = "fits on no set of nodes"
	case !narrowest.Preferred:
		verdict = fmt.Sprintf("should be on %s, but now needs %s", countNodes(ideal), countNodes(narrowest.Nodes.Count()))
	default:
		verdict = "needs " + countNodes(narrowest.Nodes.Count())
	}
	if len(hint.Needs) == 0 {
		return fmt.Sprintf("%s %s", hint.Resource, verdict)
	}

	need := hint.Needs[0]
	text := fmt.Sprintf("%s: %s %s (%s", hint.Resource, format(hint.Resource, need.Amount), verdict, describeSupply(hint.Resource, need.Supply))
	var near nodekit.NUMANodes
	for _, place := range hint.Near {
		near |= place
	}
	if near != 0 {
		text += fmt.Sprintf("; its init containers' are on node %s", near)
	}
	if hint.Excluded&m.chooser.Nodes != 0 {
		text += fmt.Sprintf("; node %s can't be joined with others", hint.Excluded&m.chooser.Nodes)
	}
	return text + ")"
}

func describeSupply(name v1.ResourceName, supply []nodekit.NUMASupply) string {
	supply = slices.DeleteFunc(slices.Clone(supply), func(s nodekit.NUMASupply) bool { return s.Free <= 0 })
	if len(supply) == 0 {
		return "none is free"
	}
	var places []string
	for _, s := range supply[:min(len(supply), maxPlaces)] {
		places = append(places, fmt.Sprintf("%s on node %s", format(name, s.Free), s.Nodes))
	}
	if len(supply) > maxPlaces {
		places = append(places, "and more")
	}
	return "free: " + strings.Join(places, ", ")
}

func format(name v1.ResourceName, amount int64) string {
	if name == v1.ResourceMemory || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix) {
		return resource.NewQuantity(amount, resource.BinarySI).String()
	}
	return strconv.FormatInt(amount, 10)
}

func countNodes(n int) string {
	if n == 1 {
		return "1 node"
	}
	return fmt.Sprintf("%d nodes", n)
}
