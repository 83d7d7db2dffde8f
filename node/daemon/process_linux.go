package daemon

import (
	"context"
	"syscall"

	"github.com/go-logr/logr"
)

// ProcessOptions configure [TuneProcess]. A zero field changes nothing.
type ProcessOptions struct {
	OOMScoreAdj  *int32
	MaxOpenFiles uint64
}

// TuneProcess applies the settings that belong to the whole process. What the kernel won't
// allow, as in a container, is only logged.
func TuneProcess(ctx context.Context, opts ProcessOptions) {
	adjustOOMScore(ctx, opts.OOMScoreAdj)
	if opts.MaxOpenFiles == 0 {
		return
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: opts.MaxOpenFiles, Max: opts.MaxOpenFiles}); err != nil {
		// Go has already raised the limit as far as it goes without privileges.
		logr.FromContextOrDiscard(ctx).V(1).Info("Could not apply maxOpenFiles", "reason", err.Error())
	}
}
