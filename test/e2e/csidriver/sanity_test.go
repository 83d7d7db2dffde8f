//go:build e2e

// Package csidriver tests examples/csidriver, and the bed's stand-ins for its sidecars.
package csidriver

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// growsMountedVolume is the one case of csi-sanity that has ext4 grow while it is mounted.
const growsMountedVolume = "should work if node-expand is called after node-publish"

func TestSanity(t *testing.T) {
	t.Parallel()
	for _, accessType := range []string{"mount", "block"} {
		t.Run(accessType, func(t *testing.T) {
			t.Parallel()
			node := testbed.NewStandaloneNode(t, testbed.NodeOptions{Stopped: true})
			driver := testbed.StartLoopDriver(t, node, "")
			argv := []string{
				testbed.Program(t, "csi-sanity"), "-ginkgo.no-color",
				"-csi.endpoint=unix://" + driver.Socket,
				"-csi.stagingdir=" + filepath.Join(node.RootDir, "staging"),
				"-csi.mountdir=" + filepath.Join(node.RootDir, "targets"),
				"-csi.testvolumeaccesstype=" + accessType,
				"-csi.testvolumesize=" + strconv.Itoa(16<<20),
				"-csi.testvolumeexpandsize=" + strconv.Itoa(32<<20),
			}
			if accessType == "mount" && !hasSysResource(t) {
				t.Logf("leaving out %q, for which the kernel wants CAP_SYS_RESOURCE", growsMountedVolume)
				argv = append(argv, "-ginkgo.skip="+growsMountedVolume)
			}
			output, err := node.Command(argv...)
			if err != nil {
				t.Fatalf("%v\n%s", err, output)
			}
			summary := regexp.MustCompile(`[1-9]\d* Passed.*`).FindString(output)
			if summary == "" {
				t.Fatalf("no case has passed:\n%s", output)
			}
			t.Log(strings.TrimSpace(summary))
			expectNothingLeft(t, driver)
		})
	}
}

func hasSysResource(t *testing.T) bool {
	var sets [2]unix.CapUserData
	check.Must(t, unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]))
	return sets[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0
}

func expectNothingLeft(t *testing.T, driver *testbed.LoopDriver) {
	t.Helper()
	if devices := driver.LoopDevices(t); len(devices) > 0 {
		t.Errorf("loop devices are left: %q", devices)
	}
	if files, err := os.ReadDir(driver.Dir); err != nil || len(files) > 0 {
		t.Errorf("the driver's directory has %v, %v", files, err)
	}
}
