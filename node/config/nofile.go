package config

import (
	"fmt"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/preflight"
)

// saferDefaults are the fields whose defaults the kubelet weakens if it has no --config.
// Here they stay as they are with a file.
var saferDefaults = []struct{ path, kubelet, consequence string }{
	{"authentication.anonymous.enabled", "true", "Requests without credentials are refused."},
	{"authentication.webhook.enabled", "false", "Bearer tokens are accepted, after a review by the API server."},
	{"authorization.mode", "AlwaysAllow", "A client, such as the API server, needs rights on the node's subresources."},
	{"readOnlyPort", "10255", "The read-only port is closed."},
	{"evictionHard", "empty", "The default thresholds lower allocatable, and pods are evicted when memory or a disk runs short."},
}

// checkSaferDefaults is for a node without --config.
func checkSaferDefaults(k *v1beta1.KubeletConfiguration, r *report) {
	defaults := defaultConfiguration()
	for _, safer := range saferDefaults {
		if _, isSet := r.origins[safer.path]; isSet {
			continue
		}
		if f := (field{path: safer.path}); !equality.Semantic.DeepEqual(f.in(k).Interface(), f.in(defaults).Interface()) {
			continue // A vendor has edited it.
		}
		r.warn(preflight.Finding{
			Outcome:     preflight.BehavesDifferently,
			Problem:     fmt.Sprintf("%s has its usual default, but is %s in a kubelet without --config", safer.path, safer.kubelet),
			Consequence: safer.consequence,
		})
	}
}
