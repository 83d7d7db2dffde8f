//go:build e2e

// Package volume tests pods' volumes, from set-up through updates and a change of agent to teardown.
package volume

import (
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
