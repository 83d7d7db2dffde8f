package criruntime_test

import (
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestRunningPodsAreWhatTheRuntimeRuns(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		done, exited, web := newPod("done", v1.RestartPolicyNever), newPod("exited", v1.RestartPolicyNever), newPod("web", v1.RestartPolicyNever)
		r.start(done, exited)
		r.pods.Put(nodekit.SourceAPI, web)
		r.exit(done, 0)
		advance(time.Minute)
		r.stop()
		r.exit(exited, 0) // Nothing stops its sandbox.

		pods, err := r.runtime.RunningPods(r.Context())
		r.must(err)
		var got []string
		for _, pod := range pods {
			got = append(got, fmt.Sprintf("%s/%s %s %d", pod.Namespace, pod.Name, pod.UID, len(pod.Spec.Containers)))
		}
		check.Equal(r, "pods, with their numbers of containers", got, []string{"ns/web uid-w 1", "ns/exited uid-e 0"})
	})
}
