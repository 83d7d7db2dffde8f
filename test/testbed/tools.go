package testbed

import (
	"cmp"
	"os"
	"path/filepath"
)

const agentVar = "NODEKIT_AGENT"

// IsKubelet reports whether the agent under test is the stock kubelet.
func IsKubelet() bool { return os.Getenv(agentVar) == "kubelet" }

// DiffersFromKubelet marks a test, or the rest of one, as expecting what the stock kubelet does not
// do. It skips only when that kubelet is the agent.
func DiffersFromKubelet(t interface {
	Helper()
	Skipf(format string, args ...any)
}, reason string) {
	t.Helper()
	if IsKubelet() {
		t.Skipf("nodekit differs from the kubelet on purpose: %s", reason)
	}
}

// AgentBinary returns the path of the agent under test.
func AgentBinary(t TB) string {
	t.Helper()
	mustBeInside(t)
	if IsKubelet() {
		return tool(t, "bin/kubelet")
	}
	if path := os.Getenv(agentVar); path != "" {
		if !filepath.IsAbs(path) {
			t.Fatalf(`testbed: %s is %q; want "kubelet" or an absolute path`, agentVar, path)
		}
		return path
	}
	return Build(t, "./examples/nodeagent")
}

// tool returns the path of a program in .tools.
func tool(t TB, name string) string {
	t.Helper()
	path := filepath.Join(bed.repo, ".tools", name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("testbed: run 'make tools': %v", err)
	}
	return path
}

// Containerd is a release of containerd. The zero value is the one that NODEKIT_CONTAINERD names, or
// else [Containerd2].
type Containerd string

const (
	// Containerd2 has streaming lists, container events and RuntimeConfig.
	Containerd2 Containerd = "2"
	// Containerd16 has none of them.
	Containerd16 Containerd = "1.6"
)

// containerdDirs says where in .tools each release and its shim are.
var containerdDirs = map[Containerd]string{Containerd2: "bin", Containerd16: "containerd-1.6"}

func (c Containerd) orDefault(t TB) Containerd {
	t.Helper()
	c = cmp.Or(c, Containerd(os.Getenv("NODEKIT_CONTAINERD")), Containerd2)
	if containerdDirs[c] == "" {
		t.Fatalf("testbed: unknown containerd release %q; want %q or %q", c, Containerd2, Containerd16)
	}
	return c
}
