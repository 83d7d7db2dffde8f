package image

import (
	"context"
	"os/exec"
	"time"
)

// command prepares a credential plugin or helper. Many are scripts, so if ctx ends
// while it runs, its children are killed with it.
func command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.WaitDelay = time.Second // A child that outlives it may hold its pipes open.
	cancelAsGroup(cmd)
	return cmd
}
