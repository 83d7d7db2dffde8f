package testbed

import (
	"context"
	"os"
	"path/filepath"
	"time"
)

// powerCutFile is in the guest's log directory. The guest writes it to have its power cut.
const powerCutFile = "power-cut"

// afterPowerCut is set in a guest that has booted for the second time.
var afterPowerCut bool

// MainWithPowerCut is [MainInGuest] for a package whose one test calls [CutPower]. The guest's
// disk then has a journal, as a real machine's does.
func MainWithPowerCut(m interface{ Run() int }) {
	guestHost{layout: twoCPUs, cutsPower: true}.main(m.Run)
}

// CutPower has the host kill the emulator, so that all is lost which has not reached the disk.
// It does not return. The guest boots again from that disk, and the test begins anew; see
// [AfterPowerCut].
func CutPower(t TB) {
	t.Helper()
	if !InGuest() || afterPowerCut {
		t.Fatalf("testbed: only a guest's power may be cut, and only once")
	}
	writeFile(t, filepath.Join(bed.LogDir, powerCutFile), nil)
	time.Sleep(patience())
	t.Fatalf("testbed: the power is still on; this package's TestMain must call MainWithPowerCut")
}

// AfterPowerCut reports whether the guest has booted after [CutPower]. Nodes that are added in
// the same order then have their names and files again, and the cluster has all that it had.
func AfterPowerCut() bool { return afterPowerCut }

func hasAskedForPowerCut(logDir string) bool {
	_, err := os.Stat(filepath.Join(logDir, powerCutFile))
	return err == nil
}

// cutPowerOnRequest runs on the host, until ctx ends.
func cutPowerOnRequest(ctx context.Context, logDir string, qemu *os.Process) {
	for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if hasAskedForPowerCut(logDir) {
			_ = qemu.Kill() // It fails only if qemu has ended already.
			return
		}
	}
}
