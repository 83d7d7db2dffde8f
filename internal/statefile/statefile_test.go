package statefile_test

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	"github.com/nodekit/nodekit/internal/statefile"
)

type counts = map[string]int

func newFile(t *testing.T) statefile.File[counts] {
	return statefile.File[counts]{Path: filepath.Join(t.TempDir(), "nodekit", "counts.json"), Version: 2}
}

func TestSavedStateIsLoaded(t *testing.T) {
	file := newFile(t)
	if got, err := file.Load(logr.Discard()); got != nil || err != nil {
		t.Fatalf("a missing file gives %v, %v", got, err)
	}
	for _, want := range []counts{{"a": 1, "b": 2}, {"a": 3}} {
		if err := file.Save(want); err != nil {
			t.Fatal(err)
		}
		if got, err := file.Load(logr.Discard()); err != nil || !maps.Equal(got, want) {
			t.Errorf("loaded %v, %v; want %v", got, err, want)
		}
	}
	if entries, _ := os.ReadDir(filepath.Dir(file.Path)); len(entries) != 1 {
		t.Errorf("the directory holds %v", entries)
	}
}

func TestDamagedFileIsSetAside(t *testing.T) {
	for _, content := range []string{
		``, `{"version":2,"state":{"a":1`, "\x00\x00\x00", `{}`, `{"version":2}`, `{"version":2,"state":{"a":1,"b":"x"}}`,
	} {
		file := newFile(t)
		if err := statefile.Write(file.Path, []byte(content)); err != nil {
			t.Fatal(err)
		}
		var logged string
		got, err := file.Load(funcr.New(func(_, args string) { logged += args }, funcr.Options{}))
		if got != nil || err != nil || !strings.Contains(logged, "counts.json") {
			t.Errorf("%q gives %v, %v and logs %q", content, got, err, logged)
		}
		if kept, err := os.ReadFile(file.Path + ".damaged"); err != nil || string(kept) != content {
			t.Errorf("%q was kept as %q, %v", content, kept, err)
		}
	}
}

func TestNewerFileIsRefusedUntouched(t *testing.T) {
	const content = `{"version":3,"state":["another","shape"]}`
	file := newFile(t)
	if err := statefile.Write(file.Path, []byte(content)); err != nil {
		t.Fatal(err)
	}
	if _, err := file.Load(logr.Discard()); !errors.Is(err, statefile.ErrNewer) || !strings.Contains(err.Error(), file.Path) {
		t.Errorf("got %v", err)
	}
	if kept, _ := os.ReadFile(file.Path); string(kept) != content {
		t.Errorf("the file now holds %q", kept)
	}
}

func TestFailedSaveKeepsTheOldState(t *testing.T) {
	file := newFile(t)
	if err := file.Save(counts{"a": 1}); err != nil {
		t.Fatal(err)
	}
	// The new content can't be written where a directory is.
	if err := os.Mkdir(filepath.Join(filepath.Dir(file.Path), ".counts.json.new"), 0o700); err != nil {
		t.Fatal(err)
	}
	saveErr := file.Save(counts{"a": 2})
	if got, err := file.Load(logr.Discard()); saveErr == nil || err != nil || got["a"] != 1 {
		t.Errorf("Save gives %v, and then Load %v, %v", saveErr, got, err)
	}
}

// Whatever a file holds, it is loaded, set aside or refused, and never lost.
func FuzzLoad(f *testing.F) {
	for _, seed := range []string{
		`{"version":2,"state":{"a":1}}`, `{"version":2,"state":null}`, `{"version":3}`, `{"version":-1}`, `{"version":1e99}`, `null`, `{"version":2,"st`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		file := statefile.File[counts]{Path: filepath.Join(t.TempDir(), "counts.json"), Version: 2}
		if err := os.WriteFile(file.Path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		state, err := file.Load(logr.Discard())
		if err != nil && !errors.Is(err, statefile.ErrNewer) {
			t.Fatal(err)
		}
		kept, readErr := os.ReadFile(file.Path)
		if readErr != nil && err == nil && state == nil {
			kept, readErr = os.ReadFile(file.Path + ".damaged")
		}
		if readErr != nil || !bytes.Equal(kept, content) {
			t.Errorf("Load gives %v, %v and leaves %q, %v", state, err, kept, readErr)
		}
	})
}

func TestDamagedFileThatHasGoneIsNoError(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state")
	if err := statefile.Write(path, nil); err != nil {
		t.Fatal(err)
	}
	found, err := statefile.Read(logr.Discard(), path, func([]byte) error {
		return errors.Join(errors.New("damaged"), os.Remove(path))
	})
	if found || err != nil {
		t.Errorf("got %v, %v", found, err)
	}
}
