package config

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/preflight"
)

// saferDefault is a field whose default the kubelet weakens if it has no --config. Here it
// stays as it is with a file.
type saferDefault struct {
	path string
	// ours and kubelets are the flags that would give the two defaults.
	ours, kubelets string
	consequence    string
}

var saferDefaults = []saferDefault{
	{"authentication.anonymous.enabled", "--anonymous-auth=false", "--anonymous-auth=true", "Requests without credentials are refused."},
	{
		"authentication.webhook.enabled", "--authentication-token-webhook=true", "--authentication-token-webhook=false",
		"Bearer tokens are accepted, after a review by the API server.",
	},
	{
		"authorization.mode", "--authorization-mode=Webhook", "--authorization-mode=AlwaysAllow",
		"A client, such as the API server, needs rights on the node's subresources.",
	},
	{"readOnlyPort", "--read-only-port=0", "--read-only-port=10255", "The read-only port is closed."},
	{
		"evictionHard", "--eviction-hard with thresholds", "--eviction-hard=",
		"The default thresholds lower allocatable, and pods are evicted when memory or a disk runs short.",
	},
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
		if strings.HasPrefix(safer.path, "auth") && !*k.EnableServer {
			continue // It guards only the HTTPS port.
		}
		r.warn(preflight.Finding{
			Outcome:     preflight.BehavesDifferently,
			Problem:     safer.path + " is not set, and its default is safer than that of a kubelet without --config",
			Consequence: fmt.Sprintf("%s\nPass %s to accept that, or %s to do as the kubelet.", safer.consequence, safer.ours, safer.kubelets),
		})
	}
}
