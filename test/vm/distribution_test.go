//go:build e2e

package vm

import (
	"testing"

	"github.com/nodekit/nodekit/test/distributions"
	"github.com/nodekit/nodekit/test/testbed"
)

// These settings have all of the distributions' that the host can't show: the systemd
// driver, systemCgroups, and protected kernel settings that are the kernel's own. The
// test is not parallel, because those are the whole machine's.
func TestDistributionWithAMachineOfItsOwn(t *testing.T) {
	testbed.GuestShell(t, "cd /proc/sys; echo 1 >vm/overcommit_memory; echo 10 >kernel/panic; echo 1 >kernel/panic_on_oops")
	settings := distributions.OpenShift
	settings.VendorFlags = "" // A guest has only the reference agent.
	settings.Switch(t)
}
