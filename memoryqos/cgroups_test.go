package memoryqos

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekit/nodekit"
)

func filesWith(t *testing.T, contents map[string]string) Files {
	t.Helper()
	root := t.TempDir()
	for name, content := range contents {
		path := filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return Files{Root: root}
}

func TestFilesServeAManagerAlone(t *testing.T) {
	want := map[string]string{
		"kubepods":                "20971520 20971520 1234567890",
		"kubepods/burstable":      "0 20971520 1234567890",
		"kubepods/burstable/podb": "0 20971520 31457280",
		"kubepods/besteffort":     "0 0 1234567890",
	}
	names, contents := []string{minFile, lowFile, highFile}, map[string]string{"cgroup.controllers": "cpu memory pids\n"}
	for dir := range want {
		for _, name := range names {
			contents[dir+"/"+name] = "1234567890"
		}
	}
	files := filesWith(t, contents)
	m, err := New(both, files, Options{})
	if err == nil {
		err = m.PreparePod(t.Context(), nodekit.PodArgs{Pod: newPod("b", "pod=20Mi/40Mi", "app=")})
	}
	if err != nil {
		t.Fatal(err)
	}
	for dir, want := range want {
		var got []string
		for _, name := range names {
			content, _ := os.ReadFile(filepath.Join(files.Root, dir, name))
			got = append(got, string(content))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s has %q, want %s", dir, got, want)
		}
	}
}

func TestFilesMakeNothingAndStayBelowRoot(t *testing.T) {
	files := filesWith(t, map[string]string{"plain/file": ""})
	for path, want := range map[string]error{"/gone": fs.ErrNotExist, "/plain": fs.ErrNotExist, "/plain/../..": fs.ErrInvalid} {
		if err := files.SetMemoryQoS(t.Context(), path, qos{Min: 1, Low: 1, High: 1}); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", path, err, want)
		}
	}
	if path := files.PodPath(newPod("/../../system", "app=")); path != "" {
		t.Errorf("a UID led to %s", path)
	}
}

func TestCgroupV1IsUnsupported(t *testing.T) {
	for _, files := range []Files{filesWith(t, map[string]string{"memory/memory.limit_in_bytes": "1"}), filesWith(t, map[string]string{"cgroup.controllers": "cpu"})} {
		for _, policy := range []Policy{tiered, {ThrottlingFactor: 1}} {
			if _, err := New(policy, files, Options{}); !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "cgroup v2") {
				t.Errorf("%+v: got %v", policy, err)
			}
		}
		m, err := New(Policy{}, files, Options{})
		if err == nil {
			m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: guaranteed})
			err = m.PreparePod(t.Context(), nodekit.PodArgs{Pod: guaranteed})
		}
		if err != nil {
			t.Errorf("switched off: %v", err)
		}
	}
}

func TestZeroFilesAreTheHosts(t *testing.T) {
	if got := filepath.ToSlash(Files{}.file("kubepods", minFile)); got != "/sys/fs/cgroup/kubepods/memory.min" {
		t.Errorf("got %s", got)
	}
}
