// Package footprint lets tests check, from outside, that a bed leaves nothing behind.
package footprint

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/internal/cgrouptree"
)

// Footprint lists the paths of a bed's processes, cgroups and directory. Its mounts and links
// cannot outlive its processes, for [Take] has seen that they are in namespaces of their own.
type Footprint []string

// Take records what a bed that is running a pod uses. The process is the one that was started, and
// dir is the bed's directory.
func Take(t testing.TB, pid int, dir string) Footprint {
	t.Helper()
	cgroups, err := cgrouptree.Dirs("/" + filepath.Base(dir))
	if err != nil || len(cgroups) == 0 {
		t.Fatalf("the cgroups of %s are %q, %v", dir, cgroups, err)
	}
	processes := descendants(t, fmt.Sprint("/proc/", pid))
	if !slices.ContainsFunc(processes, func(p string) bool { return strings.HasPrefix(read(p+"/comm"), "containerd-shim") }) {
		t.Fatalf("there is no shim among %q", processes)
	}
	for _, kind := range []string{"mnt", "net"} {
		own, err := os.Readlink("/proc/self/ns/" + kind)
		if err != nil {
			t.Fatal(err)
		}
		for _, process := range processes {
			if its, _ := os.Readlink(process + "/ns/" + kind); its == own {
				t.Errorf("%s shares the test's %s namespace", read(process+"/comm"), kind)
			}
		}
	}
	if strings.Contains(read("/proc/self/mountinfo"), dir) {
		t.Errorf("mounts below %s have spread to the test", dir)
	}
	return slices.Concat(processes, cgroups, []string{dir})
}

// Left returns an error naming whatever is still there.
func (f Footprint) Left() error {
	left := slices.DeleteFunc(slices.Clone(f), func(path string) bool {
		_, err := os.Lstat(path)
		return os.IsNotExist(err)
	})
	if len(left) > 0 {
		return fmt.Errorf("left behind: %q", left)
	}
	return nil
}

// descendants returns the /proc directories of the processes below the given one.
func descendants(t testing.TB, process string) []string {
	all, err := filepath.Glob("/proc/[0-9]*")
	if err != nil {
		t.Fatal(err)
	}
	children := map[string][]string{}
	for _, p := range all {
		_, rest, _ := strings.Cut(read(p+"/status"), "\nPPid:\t")
		parent, _, _ := strings.Cut(rest, "\n")
		children["/proc/"+parent] = append(children["/proc/"+parent], p)
	}
	found := slices.Clone(children[process])
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i]]...)
	}
	return found
}

// read returns nothing for a process that has just ended.
func read(path string) string {
	content, _ := os.ReadFile(path)
	return strings.TrimSpace(string(content))
}
