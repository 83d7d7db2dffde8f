package core

import (
	"context"
	"slices"
	"strings"

	"github.com/nodekit/nodekit/node/daemon"
)

// A StartChecker is a component, or a hook that is one, which can tell beforehand why its
// Run would fail.
type StartChecker interface {
	// CheckStart is called under the rules of [Builder.AddCheck].
	CheckStart(ctx context.Context) error
}

// AddCheck adds to [Agent.CheckStart]. The function returns why the agent can't start. It
// must change nothing, and must not mind that another agent still runs the node.
func (b *Builder) AddCheck(check func(ctx context.Context) error) {
	b.checks = append(b.checks, check)
}

func (b *Builder) addCoreChecks() {
	rootDir := b.Config.RootDir
	b.AddCheck(func(context.Context) error { return daemon.CheckClaim(rootDir, b.opts.Claim) })
	b.AddCheck(func(ctx context.Context) error {
		err := b.Server.CheckPortsFree()
		if err != nil && daemon.InUse(ctx, rootDir) {
			return nil // The agent that is to be replaced has them.
		}
		return err
	})
}

// CheckStart returns each reason why [Agent.Run] would fail once no other agent runs the
// node. It changes nothing. Run begins with these same checks.
func (a *Agent) CheckStart(ctx context.Context) (errs []error) {
	checks := slices.Clone(a.parts.checks)
	for _, component := range a.parts.components {
		if checker, ok := component.(StartChecker); ok {
			checks = append(checks, checker.CheckStart)
		}
	}
	for _, check := range checks {
		err := check(ctx)
		if err == nil {
			continue
		}
		// Many parts need the same directory.
		if !slices.ContainsFunc(errs, func(seen error) bool { return strings.HasSuffix(seen.Error(), err.Error()) }) {
			errs = append(errs, err)
		}
	}
	return errs
}

// AwaitsCertificate reports whether requests to the API server wait until the agent runs, and
// has been issued a client certificate.
func (a *Agent) AwaitsCertificate() bool { return a.parts.apiClient.AwaitsCertificate() }
