package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/nodekit/nodekit/agent/core"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
)

// stopTimeout covers the agent's own ordered stop, and is within the 90 s that systemd allows.
const stopTimeout = 80 * time.Second

// gcPercent is half of Go's default. The agent makes little garbage, so more collections cost
// less than the memory that they save.
const gcPercent = 50

// Main runs the agent as the process's one job, in the kubelet's place. It takes the
// kubelet's flags and these, along with any that the caller has put in [pflag.CommandLine]:
//
//	--check        say what would keep the agent from starting or make it behave differently, and exit
//	--contention   see [Options.Contention]
//
// It also takes --offline-recovery and --offline-recovery-key-file; see [Options.OfflineRecovery].
//
// It logs to standard error, keeps systemd informed, and returns on SIGINT or SIGTERM.
// After a failure it exits with code 1. Unless GOGC is set, it runs as with GOGC=50.
//
// With the arguments "explain [pod]" it runs nothing, and asks the node's agent why pods are stuck.
func Main(opts Options) {
	opts.Name = cmp.Or(opts.Name, "nodeagent")
	opts.KubeletVersion = cmp.Or(opts.KubeletVersion, core.DefaultKubeletVersion)
	pflag.CommandLine.Init(os.Args[0], pflag.ContinueOnError) // Otherwise the usage would bury a mistake.
	flags := config.AddFlags(pflag.CommandLine)
	flags.Vendor = opts.Vendor
	checkOnly := pflag.Bool("check", false, "say what would keep the agent from starting or make it behave differently, change nothing, and exit")
	pflag.BoolVar(&opts.Contention, "contention", opts.Contention, "measure with eBPF which containers are starved, and by whom")
	readOfflineKey := addOfflineFlags(pflag.CommandLine, &opts)
	if len(os.Args) > 1 && os.Args[1] == explainCommand {
		exitOnError(opts.Name, runExplain(opts.Name, pflag.Lookup("root-dir").Value.String(), os.Args[2:]))
		return
	}
	err := flags.Parse(os.Args[1:])
	if errors.Is(err, pflag.ErrHelp) {
		return
	}
	exitOnError(opts.Name, err)
	if pflag.Arg(0) == explainCommand {
		exitOnError(opts.Name, errors.New(explainCommand+" must come before its flags"))
	}
	if flags.VersionRequested() {
		printVersion(flags, opts)
		return
	}
	exitOnError(opts.Name, readOfflineKey())

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	if *checkOnly {
		err = runCheck(ctx, flags, opts)
	} else if err = runAgent(ctx, flags, opts); ctx.Err() != nil {
		err = nil // Being told to stop is no failure.
	}
	stop()
	exitOnError(opts.Name, err)
}

func exitOnError(name string, err error) {
	if err != nil {
		printFailure(name, err)
		os.Exit(1)
	}
}

func runAgent(ctx context.Context, flags *config.Flags, opts Options) error {
	cfg, warnings, err := flags.Load()
	if err != nil {
		return errors.New(strings.Join(append(warnings, err.Error()), "\n")) // A warning may explain the error.
	}
	ctx, log, err := openLog(ctx, cfg)
	if err != nil {
		return err
	}
	return serveWithLog(ctx, log, cfg, warnings, opts)
}

func serve(ctx context.Context, cfg *config.Config, opts Options) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if cfg.LockFile != "" {
		var onContention func()
		if cfg.ExitOnLockContention {
			onContention = stop
		}
		release, err := daemon.AwaitLockFile(ctx, cfg.LockFile, onContention)
		if err != nil {
			return fmt.Errorf("--lock-file: %w", err)
		}
		defer release()
	}
	daemon.TuneProcess(ctx, daemon.ProcessOptions{OOMScoreAdj: cfg.OOMScoreAdj, MaxOpenFiles: uint64(cfg.MaxOpenFiles)})
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	if cfg.EnableContentionProfiling {
		runtime.SetBlockProfileRate(1)
	}

	agent, err := New(ctx, cfg, nil, opts)
	if err != nil {
		return err
	}
	return daemon.Run(ctx, []daemon.Part{agent}, daemon.RunOptions{Healthy: agent.Healthy, Started: agent.node.Started(), StopTimeout: stopTimeout})
}
