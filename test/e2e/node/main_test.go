//go:build e2e

// Package node tests a node's presence in the cluster: its configuration, its credentials, and
// its Node and Lease.
package node

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	check.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check.Must(t, os.WriteFile(path, []byte(content), 0o600))
}
