package compat

import (
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/podspec"
)

// unsupportedFields says, field by field, what the pod asks for in vain.
func (g *Guard) unsupportedFields(pod *v1.Pod) []string {
	var problems []string
	refuse := func(asked bool, field, feature string) {
		if asked {
			problems = append(problems, fmt.Sprintf("spec.%s: this node has no %s", field, feature))
		}
	}
	spec := &pod.Spec
	refuse(!ptr.Deref(spec.HostUsers, true) && !g.opts.UserNamespaces, "hostUsers", "user namespaces")
	refuse(len(spec.ResourceClaims) > 0 && !g.opts.ResourceClaims, "resourceClaims", "dynamic resource allocation")
	for c := range podspec.All(pod) {
		at := fmt.Sprintf("%s[%d]", c.Kind.Field(), c.Index)
		for i, rule := range c.RestartPolicyRules {
			refuse(!podspec.IsKnownAction(rule.Action), fmt.Sprintf("%s.restartPolicyRules[%d].action", at, i), string(rule.Action)+" action")
		}
		for _, name := range slices.Sorted(maps.Keys(c.Resources.Limits)) {
			if amount := c.Resources.Limits[name]; g.plugins.provide(name) && !amount.IsZero() && !claimedFor(pod, c.Name, name) {
				refuse(true, fmt.Sprintf("%s.resources.limits[%s]", at, name), "device plugins"+g.plugins.doubt)
			}
		}
	}
	return problems
}
