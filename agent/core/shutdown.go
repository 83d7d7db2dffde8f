package core

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/shutdown"
)

// finishShutdownTimeout is within the 90 s that systemd gives a service to stop.
const finishShutdownTimeout = time.Minute

// ShutDown stops the pods of a running agent in order of priority, and returns when the
// machine may go down. It is what systemd's announcement of a shutdown brings about.
//
// The periods are the configured ones, or else 30 s in all, and are shortened to fit ctx's
// deadline. The error says what was not done in time. The Node stays NotReady until
// [Agent.Resume], or until another agent starts.
func (a *Agent) ShutDown(ctx context.Context) error { return a.parts.Shutdown.ShutDown(ctx) }

// Resume cancels a shutdown, and opens the node to pods again.
func (a *Agent) Resume() { a.parts.Shutdown.Resume() }

// finishShutdown is for an agent that was told to stop. Its exit would let the machine go down.
func (a *Agent) finishShutdown(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, finishShutdownTimeout)
	defer cancel()
	a.parts.Shutdown.Drain(ctx)
}

// addShutdown has pods stopped before the machine goes down.
func (b *Builder) addShutdown() (err error) {
	groups := shutdownGroups(b.Config)
	b.Shutdown, err = shutdown.New(b.Config.NodeName, b.knownPods(), b.Control, shutdown.Options{
		Groups:   groups,
		Flush:    b.flushStatuses,
		OnChange: b.Node.Wake,
		RootDir:  b.Config.RootDir,
		Recorder: b.Recorder,
	})
	if err != nil {
		return err
	}
	b.Node.Amend(b.Shutdown.AmendNode)
	b.Server.Register("/metrics", b.Shutdown)
	if len(groups) == 0 || b.opts.NoLogind || !b.Config.Enabled("GracefulNodeShutdown") {
		return nil
	}
	logind := shutdown.NewLogind(b.Shutdown, shutdown.LogindOptions{})
	b.OnStart(func(ctx context.Context) error {
		logind.Start(ctx)
		return nil
	})
	b.AddComponent(logind)
	return nil
}

// shutdownGroups returns none unless some time is configured.
func shutdownGroups(cfg *config.Config) []shutdown.Group {
	critical := cfg.ShutdownGracePeriodCriticalPods.Duration
	groups := []shutdown.Group{
		{Priority: 0, Period: cfg.ShutdownGracePeriod.Duration - critical},
		{Priority: shutdown.CriticalPriority, Period: critical},
	}
	if len(cfg.ShutdownGracePeriodByPodPriority) > 0 {
		groups = nil
	}
	for _, g := range cfg.ShutdownGracePeriodByPodPriority {
		groups = append(groups, shutdown.Group{Priority: g.Priority, Period: time.Duration(g.ShutdownGracePeriodSeconds) * time.Second})
	}
	if !slices.ContainsFunc(groups, func(g shutdown.Group) bool { return g.Period > 0 }) {
		return nil
	}
	return groups
}

// flushStatuses waits until the API server shows the pods' ends, that the Node is not Ready,
// and which volumes may be detached.
func (b *Builder) flushStatuses(ctx context.Context) error {
	if err := b.statuses.Flush(ctx); err != nil {
		return err
	}
	return b.Node.Await(ctx, func(stored *v1.Node) bool {
		isReady := slices.ContainsFunc(stored.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
		})
		return !isReady && slices.Equal(stored.Status.VolumesInUse, b.Node.Node().Status.VolumesInUse)
	})
}
