package main

import (
	"net/netip"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/agent/agenttest"
)

func TestRuntimeKeepsItsContract(t *testing.T) {
	runtime, err := newRuntime(t.TempDir(), netip.MustParseAddr("127.0.0.1"))
	if err == nil {
		err = agenttest.CheckRuntime(t.Context(), runtime, agenttest.Workloads{
			Idle:    v1.Container{Command: []string{"sleep", "3600"}},
			Failing: v1.Container{Command: []string{"false"}},
		})
	}
	if err != nil {
		t.Error(err)
	}
}
