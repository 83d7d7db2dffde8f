package contention

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestFindingCgroups(t *testing.T) {
	tree := cgroupTree{unified: t.TempDir()}
	want := map[types.UID]string{
		"1-a": "/kubepods/pod1-a",
		"2-b": "/podium/kubepods/besteffort/pod2-b",
		"3-c": "/kubepods.slice/kubepods-pod3_c.slice",
		"4-d": "/k.slice/k-kubepods.slice/k-kubepods-burstable.slice/k-kubepods-burstable-pod4_d.slice",
	}
	containers := map[types.UID]string{"1-a": "id", "2-b": "crio-id", "3-c": "crio-id.scope", "4-d": "cri-containerd-id.scope"}
	for uid, pod := range want {
		for _, below := range []string{containers[uid] + "/kubepods/podforged", "crio-conmon-id.scope", "other/id"} {
			check.Must(t, os.MkdirAll(filepath.Join(tree.unified, pod, below), 0o755))
		}
		if got, _ := tree.container(pod, "id"); got != pod+"/"+containers[uid] {
			t.Errorf("the container of %s is %q", pod, got)
		}
	}
	check.Must(t, os.MkdirAll(tree.unified+"/system.slice/podman.service", 0o755))
	if diff := cmp.Diff(want, tree.pods("/")); diff != "" {
		t.Error(diff)
	}
}

func TestLaterPodsAreFoundWithoutAWalk(t *testing.T) {
	for first, later := range map[string]string{
		"/kubepods/burstable/pod1-a":            "/kubepods/burstable/pod22-bb",
		"/kubepods.slice/kubepods-pod1_a.slice": "/kubepods.slice/kubepods-pod22_bb.slice",
	} {
		locator := podLocator{tree: cgroupTree{unified: t.TempDir()}, root: "/"}
		for i, uid := range []types.UID{"1-a", "22-bb"} {
			want := []string{first, later}[i]
			check.Must(t, os.MkdirAll(filepath.Join(locator.tree.unified, want, "container"), 0o755))
			if got, _ := locator.begin()(uid); got != want {
				t.Errorf("%s is in %q, want %s", uid, got, want)
			}
			locator.root = "/where-a-walk-finds-nothing"
		}
		if got, found := locator.begin()("1-a/container"); found {
			t.Errorf("a UID with a slash is in %s", got)
		}
	}
}

func TestKillsOnCgroupV1(t *testing.T) {
	mount := t.TempDir()
	write(t, mount+"/unified/cgroup.controllers", "")
	write(t, mount+"/memory/c/memory.oom_control", "oom_kill_disable 1\nunder_oom 0\noom_kill 3\n")
	tree, err := openCgroupTree(mount)
	check.Must(t, err)
	if got := tree.readMemory("/c", memoryStats{}); got != (memoryStats{oomKills: 3}) {
		t.Errorf("got %+v", got)
	}
}

func FuzzLastNumber(f *testing.F) {
	f.Add("some avg10=0.00 total=1\n", uint64(7))
	f.Add("full \nfull =\nfull total=-1", uint64(0))
	f.Fuzz(func(t *testing.T, text string, number uint64) {
		if lastNumber(text+"\nfull 1", "full") != 1 || lastNumber(text+"\nfull 2", "full") != 2 {
			return // The text has such a line already.
		}
		if got := lastNumber(fmt.Sprintf("%s\nfull avg10=0.50 total=%d\n", text, number), "full"); got != number {
			t.Errorf("got %d", got)
		}
	})
}
