package agent

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/logging"
	"github.com/nodekit/nodekit/node/preflight"
)

// runCheck is --check.
func runCheck(ctx context.Context, flags *config.Flags, opts Options) error {
	loaded := make(chan *config.Config, 1)
	report := step(ctx, "reading the configuration", preflight.WillNotStart, func(context.Context) preflight.Report {
		cfg, report := flags.Check()
		if cfg != nil {
			loaded <- cfg
		}
		return report
	})
	select {
	case cfg := <-loaded:
		report = append(report, checkProcess(ctx, cfg, opts)...)
	default:
	}
	if ctx.Err() != nil {
		return errors.New("the check was interrupted")
	}
	fmt.Print(report)
	if !report.Passed() {
		return errors.New("not all that this node uses is supported")
	}
	fmt.Println("All that this node uses is supported.")
	return nil
}

// checkProcess adds to [Preflight] what [Main] does around the agent.
func checkProcess(ctx context.Context, cfg *config.Config, opts Options) (report preflight.Report) {
	// The report says all that matters, and libraries' logs would bury it.
	log, err := logging.New(cfg.Logging, logging.Options{Stdout: io.Discard, Stderr: io.Discard})
	if err != nil {
		return preflight.Report{{Outcome: preflight.WillNotStart, Problem: err.Error(), Consequence: restUnchecked}}
	}
	log.CaptureProcess()
	opts.Log = log
	if cfg.LockFile != "" {
		if err := daemon.CheckLockFile(cfg.LockFile); err != nil {
			report = append(report, preflight.Finding{Outcome: preflight.WillNotStart, Problem: "--lock-file: " + err.Error()})
		}
	}
	return append(report, Preflight(ctx, cfg, nil, opts)...)
}
