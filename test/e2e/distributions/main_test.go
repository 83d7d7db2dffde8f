//go:build e2e

// Package distributions tests what a distribution or an operator needs in order to change agents:
// the kubelet's settings as they are, and a --check that can be trusted.
package distributions

import (
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
