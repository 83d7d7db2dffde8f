//go:build e2e

package cpus

import (
	"testing"

	"github.com/nodekit/nodekit/test/e2e/contention/scenario"
)

// The guest's kernel throttles whole run queues, where newer ones throttle each task.
// The test is not parallel, because another node's pods would run on its exclusive CPU.
func TestContention(t *testing.T) { scenario.Run(t, true) }
