//go:build e2e

// Package vm has the tests that need cgroup v2, systemd or a machine of their own. They run in
// one emulated guest; see [testbed.MainInGuest].
package vm

import (
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.MainInGuest(m) }
