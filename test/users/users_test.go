//go:build e2e

// Package users builds programs as nodekit's users would write them, each in a module of
// its own, and runs them against a real API server.
package users

import (
	"os"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/users/program"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// build vets and builds a module of this directory, and returns the program's path.
func build(t *testing.T, module string) string {
	t.Helper()
	path := "/run/" + module // The bed's /run is its own.
	program.Output(t, "./with-checkout", "go", "vet", "./"+module)
	program.Output(t, "./with-checkout", "go", "build", "-o", path, "./"+module)
	check.Must(t, os.Chmod(path, 0o755))
	return path
}
