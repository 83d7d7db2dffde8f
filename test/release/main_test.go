//go:build e2e

// Package release tests what users receive: the archives, and the module as the go command fetches it.
// It runs on the test bed, where there is no network.
package release

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	checkout = "../.."
	version  = "v1.99.0"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// shell runs programs in a directory, with additions to the environment.
type shell struct {
	dir string
	env []string
}

// run requires success, and returns the standard output.
func (s shell) run(t *testing.T, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = s.dir, append(os.Environ(), s.env...), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func checkVersion(t *testing.T, agent string) {
	t.Helper()
	check.Contains(t, "the output of --version", shell{}.run(t, agent, "--version"), "nodeagent "+version+" (Kubernetes v1.")
}
