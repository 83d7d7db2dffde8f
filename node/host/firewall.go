package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/go-logr/logr"
)

// These are the kubelet's names. kube-proxy, network plugins and iptables-wrapper look for them.
const (
	firewallChain = "KUBE-FIREWALL"
	hintChain     = "KUBE-IPTABLES-HINT"
	canaryChain   = "KUBE-KUBELET-CANARY"
)

// firewallTimeout bounds one pass over a firewall, so that a hung iptables can't keep pods from starting.
const firewallTimeout = 20 * time.Second

// An entry is a chain or a rule, as the arguments of iptables that find it and that add it.
type entry struct{ find, add []string }

func chain(table, name string) entry {
	return entry{find: []string{"-t", table, "-S", name}, add: []string{"-t", table, "-N", name}}
}

// filterRule is added by the operation "-I", at the head of its chain, or "-A", at the end.
func filterRule(operation, chain string, rule ...string) entry {
	return entry{
		find: append([]string{"-t", "filter", "-C", chain}, rule...),
		add:  append([]string{"-t", "filter", operation, chain}, rule...),
	}
}

// A firewall is the part of one IP family's iptables that is the agent's.
type firewall struct {
	program string
	run     commandRunner
	// entries are in the order in which they can be added.
	entries []entry
	// watched are the entries whose loss starts a repair. They leave out the nat table,
	// which kube-proxy makes large and legacy iptables reads whole.
	watched []entry
}

// ipv6Firewall has no rules, because IPv6 has nothing like route_localnet.
func ipv6Firewall(run commandRunner) firewall {
	hint, canary := chain("mangle", hintChain), chain("mangle", canaryChain)
	return firewall{
		program: "ip6tables",
		run:     run,
		entries: []entry{hint, chain("nat", canaryChain), chain("filter", canaryChain), canary},
		watched: []entry{hint, canary},
	}
}

func ipv4Firewall(run commandRunner) firewall {
	// kube-proxy adds the same rules. Any difference, even in the comment, would double them.
	rules := []entry{
		filterRule("-A", firewallChain,
			"-m", "comment", "--comment", "block incoming localnet connections",
			"--dst", "127.0.0.0/8", "!", "--src", "127.0.0.0/8",
			"-m", "conntrack", "!", "--ctstate", "RELATED,ESTABLISHED,DNAT",
			"-j", "DROP"),
		filterRule("-I", "INPUT", "-j", firewallChain),
		filterRule("-I", "OUTPUT", "-j", firewallChain),
	}
	markers := ipv6Firewall(run)
	return firewall{
		program: "iptables",
		run:     run,
		entries: slices.Concat([]entry{chain("filter", firewallChain)}, rules, markers.entries),
		watched: slices.Concat(rules, markers.watched),
	}
}

// ensure adds the entries that are missing. One that fails does not hold up the others.
func (f firewall) ensure(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, firewallTimeout)
	defer cancel()
	if f.intact(ctx) {
		return nil
	}
	var errs []error
	for _, entry := range f.entries {
		err := f.iptables(ctx, entry.find)
		// Any other failure leaves open whether a rule is there, and adding it might double it.
		if isNotFound(err) {
			logr.FromContextOrDiscard(ctx).V(2).Info("Adding to the firewall", "program", f.program, "arguments", entry.add)
			err = f.iptables(ctx, entry.add)
		}
		if errors.Is(err, exec.ErrNotFound) || ctx.Err() != nil {
			return err
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (f firewall) intact(ctx context.Context) bool {
	for _, entry := range f.watched {
		if f.iptables(ctx, entry.find) != nil {
			return false
		}
	}
	return true
}

// iptables waits up to 5 seconds for the lock that other users of legacy iptables hold.
func (f firewall) iptables(ctx context.Context, args []string) error {
	return f.run(ctx, f.program, append([]string{"-w", "5"}, args...))
}

// isNotFound reports whether iptables said that there is no such chain or rule.
func isNotFound(err error) bool {
	var exit exitError
	return errors.As(err, &exit) && exit.ExitCode() == 1
}

// exitError is the error of a program that ran and failed.
type exitError interface {
	error
	ExitCode() int
}

// A commandRunner runs a program to its end.
type commandRunner func(ctx context.Context, program string, args []string) error

func runCommand(ctx context.Context, program string, args []string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.WaitDelay = time.Second // It may be a script, whose children outlive it and keep the pipe open.
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), err, bytes.TrimSpace(output))
	}
	return nil
}
