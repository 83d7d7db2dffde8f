package volume

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestRemovalFollowsNoLinkAndReachesAnyDepth(t *testing.T) {
	outer := t.TempDir()
	dir, kept := filepath.Join(outer, "pod"), filepath.Join(outer, "kept/file")
	write(t, kept, "kept")
	must(t, os.Mkdir(dir, 0o755))
	must(t, os.Symlink("../kept", filepath.Join(dir, "link")))
	root, err := os.OpenRoot(dir)
	must(t, err)
	defer root.Close()
	must(t, root.MkdirAll(strings.Repeat("longer-than-any-path-may-be/", 3*maxOpenDirs), 0o755))

	must(t, removeTree(t.Context(), dir))
	equal(t, "what is left", append(names(t, outer), read(kept)), []string{"kept", "kept"})
}
