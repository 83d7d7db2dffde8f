package lifecycle_test

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestHandlerOutlastsARuntimeThatIsAway(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		r.setUnwell(runtimeItself, true)
		pod := r.create(newPod("p", never, container("a", postStart(command("sleep", "1s")))))
		r.advance(time.Minute)
		r.wantNeverReady(pod, "a")
		r.setUnwell(runtimeItself, false)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready")
	})
}

func TestUnknownRestartRuleIsRefused(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", never, container("a", func(c *v1.Container) {
			c.RestartPolicyRules = []v1.ContainerRestartRule{{Action: "Hibernate"}}
		})))
		r.advance(time.Second)
		check.Contains(t, "the message", r.status(pod).Message, "spec.containers[0].restartPolicyRules[0].action")
	})
}
