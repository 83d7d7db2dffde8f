package criruntime_test

import (
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestAnotherAgentsLogsAreNoLeftovers(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.start(newPod("web", v1.RestartPolicyAlways))
		r.stop()
		leftovers := func(rootDir string) int {
			opts := r.opts
			opts.RootDir = rootDir
			runtime, err := criruntime.New(r.cri.Client(), opts)
			r.must(err)
			uids, err := runtime.ListLeftovers(r.Context())
			r.must(err)
			return len(uids)
		}
		check.Equal(r.T, "its own agent's", leftovers(r.opts.RootDir), 1)
		check.Equal(r.T, "another's", leftovers(r.TempDir()), 0)
		r.must(os.RemoveAll(r.opts.RootDir))
		check.Equal(r.T, "another's, once the first has gone for good", leftovers(r.TempDir()), 1)
	})
}
