//go:build e2e

// Package static tests static pods and their mirrors.
package static

import (
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
