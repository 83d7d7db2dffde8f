package statefile_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/statefile"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestOverwriteKeepsTheFile(t *testing.T) {
	file := statefile.File[string]{Path: filepath.Join(t.TempDir(), "state"), Version: 1}
	check.Must(t, file.Save("first"))
	before, err := os.Stat(file.Path)
	check.Must(t, err)
	for _, state := range []string{"a longer state", "short"} {
		check.Must(t, file.Overwrite(state))
		got, err := file.Load(logr.Discard())
		check.Must(t, err)
		after, err := os.Stat(file.Path)
		check.Must(t, err)
		if got != state || !os.SameFile(before, after) {
			t.Errorf("got %q, want %q in the same file", got, state)
		}
	}
}
