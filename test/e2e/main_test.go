//go:build e2e

// Package e2e tests the reference agent from outside, on the test bed. Package testbed says how to
// write a test here.
package e2e

import (
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
