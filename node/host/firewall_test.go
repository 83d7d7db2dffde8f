package host

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func kubeletChains() map[string][]string {
	return map[string][]string{
		"iptables filter INPUT":  {"-j KUBE-FIREWALL"},
		"iptables filter OUTPUT": {"-j KUBE-FIREWALL"},
		"iptables filter KUBE-FIREWALL": {"-m comment --comment block incoming localnet connections " +
			"--dst 127.0.0.0/8 ! --src 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"},
		"iptables mangle KUBE-IPTABLES-HINT":   nil,
		"iptables mangle KUBE-KUBELET-CANARY":  nil,
		"iptables nat KUBE-KUBELET-CANARY":     nil,
		"iptables filter KUBE-KUBELET-CANARY":  nil,
		"ip6tables mangle KUBE-IPTABLES-HINT":  nil,
		"ip6tables mangle KUBE-KUBELET-CANARY": nil,
		"ip6tables nat KUBE-KUBELET-CANARY":    nil,
		"ip6tables filter KUBE-KUBELET-CANARY": nil,
	}
}

func TestFirewallIsRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t)
		h.start(Options{})
		check.Equal(t, "the chains", h.chains, kubeletChains())
		for what, change := range map[string]func(){
			"nothing":         func() {},
			"a full flush":    h.flush,
			"a lost rule":     func() { h.chains["iptables filter KUBE-FIREWALL"] = nil },
			"a lost jump":     func() { h.chains["iptables filter INPUT"] = nil },
			"a lost hint":     func() { delete(h.chains, "ip6tables mangle KUBE-IPTABLES-HINT") },
			"a lost canary":   func() { delete(h.chains, "iptables mangle KUBE-KUBELET-CANARY") },
			"a lost out jump": func() { h.chains["iptables filter OUTPUT"] = nil },
		} {
			h.aMinuteAfter(change)
			check.Equal(t, "the chains after "+what, h.chains, kubeletChains())
		}
		check.Equal(t, "errors", h.errors, nil)
	})
}

func TestFirewallComesBeforeOtherRules(t *testing.T) {
	h := newFakeHost(t)
	h.chains["iptables filter INPUT"] = []string{"-p tcp -j ACCEPT"}
	check.Must(t, h.manager(Options{}).Setup(h.context()))
	check.Equal(t, "INPUT", h.chains["iptables filter INPUT"], []string{"-j KUBE-FIREWALL", "-p tcp -j ACCEPT"})
}

func TestFirewallCanBeLeftAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t)
		h.start(Options{NoIPTablesChains: true})
		h.aMinuteAfter(func() {})
		check.Equal(t, "the number of chains", len(h.chains), 2)
	})
}

// failing returns a beforeCommand that fails the command lines that hold part.
func failing(part string, err error) func(context.Context, string) error {
	return func(_ context.Context, line string) error {
		if strings.Contains(line, part) {
			return err
		}
		return nil
	}
}

func TestFailedCheckDoublesNoRule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t)
		h.start(Options{})
		const lockIsHeld = exitCodeError(4)
		h.aMinuteAfter(func() { h.beforeCommand = failing(" -C ", lockIsHeld) })
		check.Equal(t, "the chains", h.chains, kubeletChains())
	})
}

func TestMissingTableCostsOnlyItsOwnChains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t)
		h.beforeCommand = failing("iptables -w 5 -t mangle", exitCodeError(3))
		h.start(Options{})
		h.aMinuteAfter(func() {})
		want := kubeletChains()
		delete(want, "iptables mangle KUBE-IPTABLES-HINT")
		delete(want, "iptables mangle KUBE-KUBELET-CANARY")
		check.Equal(t, "the chains", h.chains, want)
		check.Equal(t, "the number of errors logged", len(h.errors), 1)

		h.aMinuteAfter(func() { h.beforeCommand = failing("", nil) })
		check.Equal(t, "the chains once the table is there", h.chains, kubeletChains())
	})
}

func TestHungIPTablesDoesNotStopTheNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newFakeHost(t)
		h.beforeCommand = func(ctx context.Context, _ string) error {
			<-ctx.Done()
			return ctx.Err()
		}
		start := time.Now()
		check.Must(t, h.manager(Options{}).Setup(h.context()))
		if took := time.Since(start); took > time.Minute {
			t.Errorf("Setup took %v", took)
		}
		check.Equal(t, "the number of errors logged", len(h.errors), 2)
	})
}
