//go:build e2e

// Package oom tests the events about OOM kills on the host's kernel.
package oom

import (
	"testing"

	"github.com/nodekit/nodekit/test/e2e/oom/scenario"
	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestEveryKillIsAnEvent(t *testing.T) {
	scenario.Run(t, testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{}))
}
