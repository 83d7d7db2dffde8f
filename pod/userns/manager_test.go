package userns

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const block = minIDsPerPod

// newManager has the given span as its subordinate IDs.
func newManager(t *testing.T, opts Options, ids span) *Manager {
	m, err := New(opts)
	check.Must(t, err)
	m.subordinates = func(context.Context) (users, groups []span, err error) { return []span{ids}, []span{ids}, nil }
	return m
}

func newPod(uid types.UID) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{HostUsers: new(false)}}
}

// idsOf returns the pod's host IDs, or else the error.
func idsOf(t *testing.T, m *Manager, uid types.UID) string {
	var options nodekit.SandboxOptions
	if err := m.ConfigureSandbox(t.Context(), nodekit.SandboxArgs{Pod: newPod(uid), Options: &options}); err != nil {
		return err.Error()
	}
	ids := options.UserNamespace
	check.Equal(t, "groups", ids.GIDs, ids.UIDs)
	return fmt.Sprintf("%d+%d", ids.UIDs[0].HostID, ids.UIDs[0].Length)
}

func TestPodsFillThePoolAndWaitForAFreeBlock(t *testing.T) {
	root := t.TempDir()
	m := newManager(t, Options{RootDir: root}, span{0, 4 * block})
	pods := []types.UID{"a", "b", "c"}
	got := make([]string, len(pods))
	var all sync.WaitGroup
	for i, uid := range pods {
		all.Go(func() { got[i] = idsOf(t, m, uid) })
	}
	all.Wait()
	check.Equal(t, "the blocks", slices.Sorted(slices.Values(got)), []string{"131072+65536", "196608+65536", "65536+65536"})

	m = newManager(t, Options{RootDir: root}, span{0, 4 * block})
	check.Contains(t, "a fourth, after a restart", idsOf(t, m, "d"), "could not find an empty slot")
	check.Equal(t, "the first again", idsOf(t, m, "a"), got[0])
	check.Must(t, m.CleanUpPod(t.Context(), nodekit.EndArgs{UID: "b"}))
	check.Equal(t, "the fourth", idsOf(t, newManager(t, Options{RootDir: root}, span{0, 4 * block}), "d"), got[1])
}

func TestOtherPodsCostNothing(t *testing.T) {
	root := t.TempDir()
	m := newManager(t, Options{RootDir: root}, usable)
	var options nodekit.SandboxOptions
	check.Must(t, m.ConfigureSandbox(t.Context(), nodekit.SandboxArgs{Pod: &v1.Pod{}, Options: &options}))
	check.Must(t, m.CleanUpPod(t.Context(), nodekit.EndArgs{UID: "a"}))
	if files, _ := os.ReadDir(root); options.UserNamespace != nil || m.held != nil || len(files) > 0 {
		t.Errorf("got %v, with files %v", options.UserNamespace, files)
	}
}

func writeRecord(t *testing.T, root, uid, content string) {
	check.Must(t, os.MkdirAll(filepath.Join(root, "pods", uid), 0o750))
	check.Must(t, os.WriteFile(filepath.Join(root, "pods", uid, "userns"), []byte(content), 0o600))
}

const kubeletsRecord = `{"uidMappings":[{"hostId":196608,"containerId":0,"length":65536}],"gidMappings":[{"hostId":196608,"containerId":0,"length":65536}]}`

func TestFileIsTheKubelets(t *testing.T) {
	root := t.TempDir()
	idsOf(t, newManager(t, Options{RootDir: root}, span{3 * block, 4 * block}), "a")
	content, err := os.ReadFile(filepath.Join(root, "pods/a/userns"))
	check.Must(t, err)
	check.Equal(t, "the file", string(content), kubeletsRecord)
}

func TestOldPodsKeepTheirIDsUnderNewSettings(t *testing.T) {
	root := t.TempDir()
	writeRecord(t, root, "old", kubeletsRecord)
	m := newManager(t, Options{RootDir: root, IDsPerPod: 2 * block}, span{0, 6 * block})
	check.Equal(t, "a new pod", idsOf(t, m, "new"), "262144+131072")
	check.Contains(t, "another", idsOf(t, m, "another"), "could not find an empty slot")
	check.Equal(t, "the old pod", idsOf(t, m, "old"), "196608+65536")
}

type runtimeFunc func(types.UID) (*nodekit.IDMappings, error)

func (f runtimeFunc) UserNamespaceOf(_ context.Context, uid types.UID) (*nodekit.IDMappings, error) {
	return f(uid)
}

func TestRuntimeStandsInForARecord(t *testing.T) {
	const hostsIDs = `{"uidMappings":[{"length":65536}],"gidMappings":[{"length":65536}]}`
	for name, content := range map[string]string{"lost": "", "cut short": kubeletsRecord[:40], "empty": "{}", "of the host": hostsIDs} {
		t.Run(name, func(t *testing.T) {
			root, away := t.TempDir(), errors.New("the runtime is away")
			m := newManager(t, Options{RootDir: root, Runtime: runtimeFunc(func(types.UID) (*nodekit.IDMappings, error) {
				return recordOfBlock(span{block, 2 * block}).mappings(), away
			})}, span{0, 2 * block})
			if content == "" {
				m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: newPod("old")})
			} else {
				writeRecord(t, root, "old", content)
			}
			check.Contains(t, "a new pod", idsOf(t, m, "new"), "the runtime is away")
			away = nil
			check.Contains(t, "a new pod", idsOf(t, m, "new"), "could not find an empty slot")
			check.Equal(t, "the old one, for the next agent", idsOf(t, newManager(t, Options{RootDir: root}, usable), "old"), "65536+65536")
		})
	}
}

func TestBlocksStayWithinThePool(t *testing.T) {
	edge := rapid.OneOf(rapid.Uint64Range(0, 9*block), rapid.Uint64Range(math.MaxUint32-9*block, math.MaxUint32+9*block))
	spans := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) span { return span{edge.Draw(t, "first"), edge.Draw(t, "end")} }), 1, 3)
	rapid.Check(t, func(t *rapid.T) {
		users, groups, size := spans.Draw(t, "users"), spans.Draw(t, "groups"), block*rapid.Uint64Range(1, 3).Draw(t, "size")
		pool := newPool(users, groups, size)
		var held []span
		for range 20 {
			got, ok := pool.findFree(rapid.Uint64Range(0, 1<<20).Draw(t, "from"), held)
			if !ok {
				return
			}
			holds := func(s span) bool { return s.first <= got.first && got.end <= s.end }
			switch {
			case got.end-got.first != size, got.first%size != 0:
				t.Fatalf("%v is no block", got)
			case got.first < block, got.end > math.MaxUint32:
				t.Fatalf("%v reaches the host's IDs", got)
			case !slices.ContainsFunc(users, holds), !slices.ContainsFunc(groups, holds), slices.Contains(held, got):
				t.Fatalf("%v is not free", got)
			}
			held = append(held, got)
		}
	})
	check.Equal(t, "blocks by default", newPool([]span{usable}, []span{usable}, block).size(), 65534)
}

func TestSubordinateIDs(t *testing.T) {
	dir := t.TempDir()
	write := func(name, content string) {
		check.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o700))
	}
	write("subuid", "# pods\r\nalice:100000:65536\r\nkubelet:65536:7208960\r\n")
	write("subgid", "999:131072:65536\nkubelet:4294901760:65536")
	check.Equal(t, "the files", fmt.Sprint(readSubordinateFiles(dir, "999")), "[{65536 7274496}] [{131072 196608} {4294901760 4294967296}] <nil>")
	check.Equal(t, "no files", fmt.Sprint(readSubordinateFiles(t.TempDir(), "999")), "[] [] <nil>")
	write("subgid", "\nkubelet:65536")
	check.Contains(t, "a bad line", fmt.Sprint(readSubordinateFiles(dir, "999")), "subgid:2: expected a first ID and a count")

	write("getsubids", "#!/bin/sh\n[ $1 = -g ] && echo '0: kubelet 131072 65536' || echo '0: kubelet 65536 131072'")
	check.Equal(t, "getsubids", fmt.Sprint(askGetsubids(t.Context(), filepath.Join(dir, "getsubids"))), "[{65536 196608}] [{131072 196608}] <nil>")

	// This is what useradd gives a user.
	check.Contains(t, "too few", idsOf(t, newManager(t, Options{RootDir: dir}, span{100000, 165536}), "a"), "the subordinate IDs of user kubelet hold no block of 65536")
}
