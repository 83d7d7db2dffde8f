// Nodeagent is a Kubernetes node made of nodekit's packages. It takes the kubelet's
// flags and configuration files.
//
// It holds no policy of its own, only wiring, and uses nothing that a copy of it
// could not. Start a custom agent from here.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
)

// kubeletVersion is what the node claims to be. kubeadm refuses a minor version
// newer than its own. Set it with -ldflags '-X main.kubeletVersion=…'.
var kubeletVersion = "v1.34.3+nodekit"

// agentVersion is linked in by make dist. Otherwise it is the module's.
var agentVersion string

// The flags that the kubelet doesn't have.
var (
	checkOnly         = pflag.Bool("check", false, "list the settings and pods that would not be supported, change nothing, and exit")
	measureContention = pflag.Bool("contention", false, "measure with eBPF which containers are starved, and by whom")
)

func main() {
	flags := config.AddFlags(pflag.CommandLine)
	pflag.Parse()
	if flags.VersionRequested() {
		fmt.Println(version())
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, flags); ctx.Err() == nil {
		exitOn(err)
	}
}

// exitOn ends the process if there is an error. Being told to stop is no failure.
func exitOn(err error) {
	if errors.Is(err, context.Canceled) {
		os.Exit(0)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "nodeagent:", err)
		os.Exit(1)
	}
}

// must is for the assembly, which starts nothing and so leaves nothing to undo.
func must[T any](made T, err error) T {
	exitOn(err)
	return made
}

func version() string {
	if build, ok := debug.ReadBuildInfo(); ok && filepath.Base(os.Args[0]) != "kubelet" {
		return fmt.Sprintf("nodeagent %s (Kubernetes %s)", cmp.Or(agentVersion, build.Main.Version), kubeletVersion)
	}
	return "Kubernetes " + kubeletVersion // kubeadm parses this.
}

func run(ctx context.Context, flags *config.Flags) error {
	cfg, warnings, err := flags.Load()
	if err != nil {
		return errors.New(strings.Join(append(warnings, err.Error()), "\n")) // A warning may explain the error.
	}
	log := textlogger.NewLogger(textlogger.NewConfig(textlogger.Verbosity(int(cfg.Logging.Verbosity))))
	klog.SetLoggerWithOptions(log, klog.ContextualLogger(true)) // for client-go
	ctx = logr.NewContext(ctx, log)
	a := &agent{cfg: cfg}
	if *checkOnly {
		return a.check(ctx, warnings)
	}
	log.Info("Starting", "version", version(), "node", cfg.NodeName)
	for _, warning := range warnings {
		log.Info("Warning: " + warning)
	}

	release, err := daemon.Claim(ctx, cfg.RootDir, daemon.ClaimOptions{
		FailSwapOn: *cfg.FailSwapOn, OOMScoreAdj: cfg.OOMScoreAdj, ShareMounts: true,
	})
	if err != nil {
		return err
	}
	defer release()

	a.assemble(ctx)
	if err := a.cgroups.Setup(ctx); err != nil {
		return err
	}
	return daemon.Run(ctx, a.parts, daemon.RunOptions{Healthy: a.runtime.Healthy})
}
