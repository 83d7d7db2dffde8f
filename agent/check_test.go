package agent_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/node/preflight"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// unlicensed is a component that knows that it can't run.
type unlicensed struct{}

func (unlicensed) CheckStart(context.Context) error { return errors.New("no licence") }

func (unlicensed) Run(context.Context) error { return errors.New("it was run") }

func TestAStartMakesTheChecksOfPreflight(t *testing.T) {
	node := agenttest.New(t)
	opts := setUp(func(b *agent.Builder) {
		b.AddCheck(func(context.Context) error { return errors.New("no GPU") })
		b.AddComponent(unlicensed{})
	})
	opts.Unprivileged = true
	check.Equal(t, "the report", agent.Preflight(t.Context(), node.Config, nil, opts), preflight.Report{
		{Outcome: preflight.WillNotStart, Problem: "no GPU"},
		{Outcome: preflight.WillNotStart, Problem: "no licence"},
	})
	if _, err := os.Stat(node.Config.RootDir); err == nil {
		t.Error("the check has made the root directory")
	}
	if err := node.TryStart(t, opts); err == nil || !strings.Contains(err.Error(), "no GPU\nno licence") {
		t.Errorf("the start gives %v", err)
	}
}

func TestCheckGivesOneFindingALine(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "resolv.conf")
	node := agenttest.New(t, func(k *v1beta1.KubeletConfiguration) { k.ResolverConfig = &missing })
	opts := setUp(func(b *agent.Builder) {
		b.AddCheck(func(context.Context) error { return errors.Join(errors.New("a"), errors.New("b")) })
	})
	opts.Unprivileged = true
	made, err := agent.New(t.Context(), node.Config, nil, opts)
	check.Must(t, err)
	defer made.Close()
	findings, err := made.Check(t.Context())
	check.Must(t, err)
	check.Equal(t, "findings", findings, []string{"a; b", "resolvConf: open " + missing + ": no such file or directory"})
}
