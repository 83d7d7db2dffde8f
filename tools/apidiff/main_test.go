package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
)

var library = map[string]string{
	"go.mod": "module example.com/lib\n\ngo 1.26\n",
	"lib.go": `package lib

import "example.com/lib/internal/impl"

const (
	Half        = 0.5
	Letter      = 'a'
	Fast   Mode = 2
)

type (
	Mode    int
	Store   = impl.Store
	Hook    interface{ Admit() error }
	Options struct {
		Retries int
		hidden  int
	}
	Set[T comparable] struct {
		base
		members map[T]bool
	}
	base struct{}
)

func (base) Promoted()        {}
func (*Set[T]) Add(T)         {}
func New[T ~int](T) *Set[T]   { return nil }
func Stop()                   {}
func Obscure()                {}
func Pause()                  {}
`,
	"internal/impl/impl.go": "package impl\ntype Store struct{}\nfunc (Store) Get() {}\nfunc Helper() {}\n",
	"README.md":             "Stop, Pause, Hook, Options.Retries, Half, Promoted and Store.Get\n",
	"CHANGELOG.md":          "# Changelog\n\n## Next\n\nDrop your calls of `Pause`.\n\n## Earlier\n\n`Stop` is new.\n",
	"sub/sub.go":            "package sub\nfunc Do() {}\n",
	"test/bed/bed.go":       "package bed\nfunc Start() {}\n",
}

func TestChanges(t *testing.T) {
	for name, c := range map[string]struct {
		file, old, new string
		want           error
		message        string
	}{
		"removed function":           {"lib.go", "func Stop", "func stop", errIncompatible, "Stop: removed"},
		"added interface method":     {"lib.go", "Admit() error", "Admit() error; Undo()", errIncompatible, "Hook.Undo: added"},
		"changed field":              {"lib.go", "Retries int", "Retries uint", errIncompatible, "Options.Retries: changed"},
		"changed constant":           {"lib.go", "0.5", "0.25", errIncompatible, "Half: value changed"},
		"no longer comparable":       {"lib.go", "hidden  int", "hidden []int", errIncompatible, "comparable"},
		"promoted method":            {"lib.go", "Promoted", "promoted", errIncompatible, "Promoted"},
		"method behind an alias":     {"internal/impl/impl.go", "Get", "Fetch", errIncompatible, "Store.Get: removed"},
		"removed package":            {"sub/sub.go", "package sub", "package main", errIncompatible, "lib/sub: removed"},
		"undocumented function":      {"lib.go", "func Obscure", "func obscure", errStale, ""},
		"break with an upgrade step": {"lib.go", "func Pause", "func pause", errStale, ""},
		"newly documented name":      {"README.md", "Half", "Half, Letter", errStale, ""},
		"added field":                {"lib.go", "Retries int", "Retries, Limit int", errStale, ""},
		"unexported field":           {"lib.go", "hidden  int", "other string", nil, ""},
		"internal function":          {"internal/impl/impl.go", "Helper", "Other", nil, ""},
		"test package":               {"test/bed/bed.go", "Start", "Begin", nil, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, files := t.TempDir(), fstest.MapFS{}
			for file, content := range library {
				files[file] = &fstest.MapFile{Data: []byte(content)}
			}
			if err := errors.Join(os.CopyFS(dir, files), run(dir, true)); err != nil {
				t.Fatal(err)
			}
			edited := strings.Replace(library[c.file], c.old, c.new, 1)
			if err := os.WriteFile(filepath.Join(dir, c.file), []byte(edited), 0o600); err != nil {
				t.Fatal(err)
			}
			if err := run(dir, false); !errors.Is(err, c.want) || err != nil && !strings.Contains(err.Error(), c.message) {
				t.Errorf("got %v, want %v with %q", err, c.want, c.message)
			}

			// Recording cures a stale baseline, but never a break that has no upgrade step.
			var want error
			if errors.Is(c.want, errIncompatible) {
				want = errIncompatible
			}
			for _, write := range []bool{true, false} {
				if err := run(dir, write); !errors.Is(err, want) {
					t.Errorf("then with -w=%t got %v, want %v", write, err, want)
				}
			}
		})
	}
}
