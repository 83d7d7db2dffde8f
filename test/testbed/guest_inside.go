package testbed

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nodekit/nodekit/test/testbed/internal/cgrouptree"
	"github.com/nodekit/nodekit/test/testbed/internal/isolate"
	"github.com/nodekit/nodekit/test/testbed/internal/pki"
)

// runAsGuest makes the whole guest the bed. It needs no namespaces, since it is thrown away.
func runAsGuest(run func() int) int {
	if err := prepareGuest(); err != nil {
		fmt.Fprintln(os.Stderr, "testbed: in the guest:", err)
		return 1
	}
	code := run()
	if err := os.WriteFile(filepath.Join(bed.LogDir, resultFile), []byte(strconv.Itoa(code)), 0o644); err != nil {
		fmt.Fprintln(os.Stderr, "testbed: in the guest:", err)
		return 1
	}
	return code
}

func prepareGuest() error {
	encoded, err := os.ReadFile(filepath.Join(guestDisk, handoffFile))
	if err != nil {
		return err
	}
	var h handoff
	if err := json.Unmarshal(encoded, &h); err != nil {
		return err
	}
	os.Args = h.Args
	for _, variable := range h.Env {
		name, value, _ := strings.Cut(variable, "=")
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	// runc starts itself again with an empty environment, so LD_LIBRARY_PATH would not do.
	const installSeccomp = `[ ! -e "$0" ] || ln -sf "$0" /usr/lib/x86_64-linux-gnu/`
	if _, err := command("sh", "-c", installSeccomp, filepath.Join(guestDisk, seccompFile)).output(); err != nil {
		return err
	}
	bed.Bed = isolate.Bed{Dir: guestDisk + "/bed", LogDir: h.LogDir, Cgroup: "/testbed"}
	bed.repo, bed.hostClusterIP = guestDisk, h.ClusterIP
	if bed.ca, err = pki.Load(h.CACert, h.CAKey); err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(bed.Dir, 0o755), os.MkdirAll(bed.LogDir, 0o755)); err != nil {
		return err
	}
	if err := syscall.Mount("logs", bed.LogDir, "9p", 0, "trans=virtio,version=9p2000.L,msize=262144"); err != nil {
		return fmt.Errorf("mounting the host's log directory: %w", err)
	}
	afterPowerCut = hasAskedForPowerCut(bed.LogDir)
	if err := cgrouptree.Delegate("/"); err != nil {
		return err
	}
	if err := cgrouptree.Create(bed.Cgroup); err != nil {
		return err
	}
	if err := setUpNetwork(); err != nil {
		return err
	}
	if err := ip("link set eth0 up master "+bridge, "route add default via "+bedIP); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(bed.LogDir, startedFile), nil, 0o644)
}

// GuestShell runs a script that may change the whole guest, and returns its trimmed output.
func GuestShell(t TB, script string) string {
	t.Helper()
	if !InGuest() {
		t.Fatalf("testbed: only a guest may be changed as a whole")
		return ""
	}
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

// ReloadSystemd has the guest's systemd write what it believes over each of its cgroups.
func ReloadSystemd(t TB) {
	t.Helper()
	// It does so after the reload, and before it starts anything.
	GuestShell(t, "systemctl daemon-reload; systemd-run --quiet --scope true")
}

// JumpClock sets the guest's wall clock forward or back. The bed's certificates are
// good for a day either way.
func JumpClock(t TB, by time.Duration) {
	t.Helper()
	if !InGuest() {
		t.Fatalf("testbed: only a guest's clock may be set")
		return
	}
	must(t, syscall.Settimeofday(new(syscall.NsecToTimeval(time.Now().Add(by).UnixNano()))))
}
