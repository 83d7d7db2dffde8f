package volume

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestRemovalFollowsNoLinkAndReachesAnyDepth(t *testing.T) {
	outer := t.TempDir()
	dir, kept := filepath.Join(outer, "pod"), filepath.Join(outer, "kept/file")
	write(t, kept, "kept")
	check.Must(t, os.Mkdir(dir, 0o755))
	check.Must(t, os.Symlink("../kept", filepath.Join(dir, "link")))
	root, err := os.OpenRoot(dir)
	check.Must(t, err)
	defer root.Close()
	check.Must(t, root.MkdirAll(strings.Repeat("longer-than-any-path-may-be/", 3*maxOpenDirs), 0o755))

	check.Must(t, removeTree(t.Context(), dir))
	check.Equal(t, "what is left", append(names(t, outer), read(kept)), []string{"kept", "kept"})
}
