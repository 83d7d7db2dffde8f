package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/go-logr/logr"
	logsapi "k8s.io/component-base/logs/api/v1"

	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/logging"
)

// errLogged stands for a failure that is in the log already.
var errLogged = errors.New("see the log")

// printFailure says why the program exits.
func printFailure(name string, err error) {
	if !errors.Is(err, errLogged) {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
	}
}

// serveWithLog is [serve], with the log's first and last entries.
func serveWithLog(ctx context.Context, log *logging.Log, cfg *config.Config, warnings []string, opts Options) error {
	opts.Log = log
	logger := log.Logger()
	logger.Info("Starting", "version", version(opts, cmp.Or(cfg.KubeletVersion, opts.KubeletVersion)), "node", cfg.NodeName)
	for _, warning := range warnings {
		logger.Info("Warning: " + warning)
	}
	err := serve(ctx, cfg, opts)
	// Whatever reads JSON would lose a line of plain text, and this one matters most.
	if err != nil && ctx.Err() == nil && cfg.Logging.Format == logsapi.JSONLogFormat {
		logger.Error(err, "Command failed")
		return errLogged
	}
	return err
}

// openLog sets up the process's log, and returns a context that has its logger.
func openLog(ctx context.Context, cfg *config.Config) (context.Context, *logging.Log, error) {
	log, err := logging.New(cfg.Logging, logging.Options{})
	if err != nil {
		return nil, nil, err
	}
	log.CaptureProcess()
	return logr.NewContext(ctx, log.Logger()), log, nil
}
