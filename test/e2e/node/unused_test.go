//go:build e2e

package node

import (
	"io"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// Package test/sim checks more features, but its agent has no root, which these need.
func TestUnusedHostFeaturesHaveNoGoroutine(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the names are those of nodekit's code")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	node.CreatePod(t, testbed.NewPod("plain", testbed.Idle("main"))).WaitReady(t)

	response, err := node.HTTPClient(t, "admin", "system:masters").Get(node.URL() + "/debug/pprof/goroutine?debug=2")
	check.Must(t, err)
	defer response.Body.Close()
	profile, err := io.ReadAll(response.Body)
	check.Must(t, err)
	check.Contains(t, "the profile", string(profile), "/node/heartbeat/")
	for stack := range strings.SplitSeq(string(profile), "\n\n") {
		for _, code := range []string{"/node/shutdown/", "/node/cgroup/qosreserved.go", "/internal/projectquota/"} {
			if strings.Contains(stack, code) {
				t.Errorf("a goroutine runs in %s:\n%s", code, stack)
			}
		}
	}
}
