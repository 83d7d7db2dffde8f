//go:build e2e

// Package security tests pods' and containers' security contexts, by what the kernel reports.
package security

import (
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
