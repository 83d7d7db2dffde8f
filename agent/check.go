package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/rest"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/agent/core"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/preflight"
)

const (
	// checkTimeout is how long each step of a check waits for answers.
	checkTimeout = 15 * time.Second
	// checkGrace is how much longer it may take to say what it was waiting for.
	checkGrace = 3 * time.Second
)

// Preflight returns what would come of [New] and [Agent.Run] with these arguments, once the
// agent that runs the node now has stopped. It changes nothing, and gives up on whatever does
// not answer within 15 s. If ctx ends first, the report does not pass.
func Preflight(ctx context.Context, cfg *config.Config, api *rest.Config, opts Options) preflight.Report {
	made := make(chan *Agent, 1)
	report := step(ctx, "setting up the agent", preflight.WillNotStart, func(ctx context.Context) preflight.Report {
		agent, err := New(ctx, cfg, api, opts)
		if err != nil {
			return preflight.Report{{Outcome: preflight.WillNotStart, Problem: err.Error(), Consequence: restUnchecked}}
		}
		made <- agent
		return nil
	})
	if len(report) > 0 {
		return report
	}
	agent := <-made
	defer agent.Close()
	return agent.preflight(ctx)
}

const restUnchecked = "The rest is checked once this is mended."

// Check lists what would keep the agent from starting on this node or make it behave
// differently, one finding a line. It changes nothing, so it can run beside the agent that it
// is to replace. [Preflight] has the same findings, sorted and with their consequences.
func (a *Agent) Check(ctx context.Context) (findings []string, err error) {
	report := a.preflight(ctx)
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for _, finding := range report {
		findings = append(findings, strings.ReplaceAll(finding.Problem, "\n", "; "))
	}
	return findings, nil
}

func (a *Agent) preflight(ctx context.Context) preflight.Report {
	return slices.Concat(
		step(ctx, "checking the host and the root directory", preflight.WillNotStart, a.checkStart),
		a.parts.leftOut,
		step(ctx, "checking the host's files and the image service", preflight.BehavesDifferently, a.checkLaterNeeds),
		a.checkVersion(),
		a.checkNodeIPs(),
		step(ctx, "checking the static pods", preflight.BehavesDifferently, a.checkStaticPods),
		step(ctx, "asking the API server", preflight.BehavesDifferently, a.checkCluster),
	)
}

// step runs a check for a limited time. A check that does not heed its context, as on a dead
// disk or with a credential plugin that hangs, is left behind, and is a finding with that outcome.
func step(ctx context.Context, what string, ifHung preflight.Outcome, check func(context.Context) preflight.Report) preflight.Report {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	done := make(chan preflight.Report, 1)
	go func() { done <- check(ctx) }()
	select {
	case report := <-done:
		return report
	case <-ctx.Done():
	}
	select {
	case report := <-done:
		return report
	case <-time.After(checkGrace):
		return preflight.Report{{Outcome: ifHung, Problem: what + " does not end", Consequence: "The agent would wait there too."}}
	}
}

func differs(problem error, consequence string) preflight.Finding {
	return preflight.Finding{Outcome: preflight.BehavesDifferently, Problem: problem.Error(), Consequence: consequence}
}

func (a *Agent) checkStart(ctx context.Context) (report preflight.Report) {
	for _, err := range a.node.CheckStart(ctx) {
		report = append(report, preflight.Finding{Outcome: preflight.WillNotStart, Problem: err.Error()})
	}
	return report
}

// checkLaterNeeds tries what the agent can start without, and needs when a pod or a certificate comes.
func (a *Agent) checkLaterNeeds(ctx context.Context) (report preflight.Report) {
	cfg := a.parts.Config
	if cfg.RotateCertificates || cfg.ServerTLSBootstrap || a.node.AwaitsCertificate() {
		if err := daemon.CheckDir(cfg.CertDir); err != nil {
			report = append(report, differs(fmt.Errorf("--cert-dir: %w", err), "The node gets no new certificate, and those that it has run out."))
		}
	}
	if _, err := a.parts.Env.NodeDNS(); err != nil {
		report = append(report, differs(err, "No pod gets a new sandbox, unless its dnsPolicy is None."))
	}
	if err := daemon.CheckDir(cfg.PodLogsDir); err != nil {
		report = append(report, differs(fmt.Errorf("podLogsDir: %w", err), "No pod starts."))
	}
	if _, err := a.parts.CRI.ImageService().ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{}); err != nil {
		endpoint := cmp.Or(cfg.ImageServiceEndpoint, cfg.ContainerRuntimeEndpoint)
		report = append(report, differs(fmt.Errorf("the image service at %s: %w", endpoint, err), "No container starts."))
	}
	return report
}

// checkVersion takes any patch release, although the kubelet takes only its own.
func (a *Agent) checkVersion() preflight.Report {
	claimed, claimedErr := utilversion.ParseGeneric(a.parts.Config.KubeletVersion)
	own, ownErr := utilversion.ParseGeneric(cmp.Or(a.parts.opts.KubeletVersion, core.DefaultKubeletVersion))
	if claimedErr != nil || ownErr != nil {
		return nil
	}
	if claimed.Major() == own.Major() && claimed.Minor() == own.Minor() {
		return nil
	}
	problem := fmt.Errorf("--version=%s is of another release than the agent", a.parts.Config.KubeletVersion)
	return preflight.Report{differs(problem, fmt.Sprintf("The Node claims that version, but behaves as one of %d.%d.", own.Major(), own.Minor()))}
}

func (a *Agent) checkNodeIPs() (report preflight.Report) {
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return nil // The addresses are then taken on trust, as the agent takes them.
	}
	for _, ip := range a.parts.Config.NodeIPs {
		isIt := func(address net.Addr) bool {
			subnet, ok := address.(*net.IPNet)
			return ok && subnet.IP.Equal(ip.AsSlice())
		}
		if !ip.IsUnspecified() && !slices.ContainsFunc(addresses, isIt) {
			problem := fmt.Errorf("--node-ip: no interface of this host has %s", ip)
			report = append(report, differs(problem, "The Node and its host-network pods claim that address all the same."))
		}
	}
	return report
}

// checkCluster looks for the Node and its pods, with the node's credentials.
func (a *Agent) checkCluster(ctx context.Context) (report preflight.Report) {
	if a.parts.Client == nil {
		return nil
	}
	if a.node.AwaitsCertificate() {
		return preflight.Report{a.cutOff(errors.New("the node has no valid client certificate, and will have to request one"))}
	}
	cfg := a.parts.Config
	_, err := a.parts.Client.Nodes().Get(ctx, cfg.NodeName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		consequence := "The agent registers a new one. Any pods that run here for a Node of another name are stopped."
		if !*cfg.RegisterNode {
			consequence = "With registerNode off, the agent gets no pods from the API server until there is one."
		}
		report = append(report, differs(fmt.Errorf("there is no Node named %s", cfg.NodeName), consequence))
	case err != nil:
		return preflight.Report{a.cutOff(fmt.Errorf("reading the Node %s: %w", cfg.NodeName, err))}
	}
	return append(report, a.checkBoundPods(ctx)...)
}

func (a *Agent) cutOff(problem error) preflight.Finding {
	if errors.Is(problem, context.DeadlineExceeded) {
		problem = fmt.Errorf("the API server at %s has not answered in %v: %w", a.parts.API.Host, checkTimeout, problem)
	}
	return differs(problem, "While that lasts, the Node is not Ready and only static pods are started. The others have not been checked.")
}
