//go:build e2e

package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// It is a static pod, because API server 1.34 refuses the action.
func TestRestartAllContainers(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "kubelet 1.34 has no such action")
	node, dir := testbed.NewStandaloneNode(t, testbed.NodeOptions{}), testbed.HostDir(t)
	noting := func(name, then string) v1.Container {
		return testbed.Shell(name, "cd /shared; hostname -i >>addresses; echo "+name+" >>journal; "+then)
	}
	trainer := noting("trainer", "until rm fail 2>/dev/null; do sleep 0.2; done; exit 88")
	trainer.RestartPolicy = new(v1.ContainerRestartPolicyNever)
	trainer.RestartPolicyRules = []v1.ContainerRestartRule{{
		Action:    v1.ContainerRestartRuleActionRestartAllContainers,
		ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{88}},
	}}
	// It ignores its signal, and has an hour to do so when the pod ends.
	helper := noting("helper", "until [ -e done ]; do sleep 0.2; done")
	helper.Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"touch", "/shared/prestop"}}}}
	spec := testbed.NewPod("job", trainer, helper)
	spec.Spec.InitContainers = []v1.Container{noting("setup", "true")}
	spec.Spec.RestartPolicy, spec.Spec.TerminationGracePeriodSeconds = v1.RestartPolicyNever, new(int64(3600))
	testbed.MountHostDir(spec, "shared", dir)

	waitForRounds := func(rounds int) {
		t.Helper()
		testbed.Eventually(t, fmt.Sprint("round ", rounds), func(context.Context) error {
			content, err := os.ReadFile(filepath.Join(dir, "journal"))
			// The app containers start in order, but may write in any.
			journal := strings.NewReplacer("trainer\nhelper", "apps", "helper\ntrainer", "apps").Replace(string(content))
			if journal != strings.Repeat("setup\napps\n", rounds) {
				return errors.Join(err, fmt.Errorf("the journal is %q", content))
			}
			return nil
		})
	}
	node.WriteManifest(t, spec)
	waitForRounds(1)
	testbed.WriteFile(t, filepath.Join(dir, "fail"), "")
	waitForRounds(2)
	node.StopAgent(t)
	testbed.WriteFile(t, filepath.Join(dir, "fail"), "")
	node.StartAgent(t)
	waitForRounds(3)

	addresses, err := os.ReadFile(filepath.Join(dir, "addresses"))
	check.Must(t, err)
	first, _, _ := strings.Cut(string(addresses), "\n")
	check.Equal(t, "the addresses", string(addresses), strings.Repeat(first+"\n", 9))
	if _, err := os.Stat(filepath.Join(dir, "prestop")); err == nil {
		t.Error("a preStop handler has run")
	}
}
