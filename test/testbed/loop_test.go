//go:build e2e

package testbed_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/internal/loopdev"
)

func TestRebootEndsDaemonsAndFreesOnlyTheNodesLoopDevices(t *testing.T) {
	t.Parallel()
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{})
	daemon := node.StartDaemon(t, "helper", "sh", "-c", "echo is up; exec sleep 3600")
	daemon.Freeze(t)
	disks := testbed.HostDir(t)
	stackLoopDevices(t, disks, node.RootDir)
	upper := loopDevicesBelow(t, node.RootDir, 1)

	node.Reboot(t)
	testbed.Eventually(t, "the node's loop device to go", func(context.Context) error { return upper.left() })
	loopDevicesBelow(t, disks, 1)
	daemon.Start(t)
	testbed.Eventually(t, "the daemon to run again", func(context.Context) error {
		if log := daemon.Log(t); !strings.HasSuffix(log, "\nis up\n") {
			return fmt.Errorf("its log is %q", log)
		}
		return nil
	})
}

// stackLoopDevices does what a driver and an agent do for a block volume. It attaches a loop device
// to a file in one directory, and a second to a bind mount of the first in another.
func stackLoopDevices(t *testing.T, imageDir, mountDir string) {
	t.Helper()
	attach := func(file string) string {
		device, err := exec.Command("losetup", "--find", "--show", file).CombinedOutput()
		if err != nil {
			t.Fatalf("losetup: %v: %s", err, device)
		}
		return strings.TrimSpace(string(device))
	}
	image, target := filepath.Join(imageDir, "image"), filepath.Join(mountDir, "device")
	testbed.WriteFile(t, image, strings.Repeat("x", 4096))
	testbed.WriteFile(t, target, "")
	if err := syscall.Mount(attach(image), target, "", syscall.MS_BIND, ""); err != nil {
		t.Fatal(err)
	}
	attach(target)
}

// loopDevices maps the file with each device's sequence number to its content. The number changes
// with the backing file, so it tells a device that is left from one that another bed has taken.
type loopDevices map[string]string

func loopDevicesBelow(t *testing.T, dir string, want int) loopDevices {
	t.Helper()
	paths, err := loopdev.Below(dir)
	if err != nil || len(paths) != want {
		t.Fatalf("the loop devices below %s are %q, %v; want %d", dir, paths, err, want)
	}
	devices := loopDevices{}
	for _, path := range paths {
		file := filepath.Join("/sys/block", filepath.Base(path), "diskseq")
		sequence, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		devices[file] = string(sequence)
	}
	return devices
}

func (l loopDevices) left() error {
	for file, sequence := range l {
		if now, _ := os.ReadFile(file); string(now) == sequence {
			return fmt.Errorf("%s is still attached", filepath.Dir(file))
		}
	}
	return nil
}
