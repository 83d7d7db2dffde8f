package volume

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestLinksMustEndWithinTheVolume(t *testing.T) {
	outer := t.TempDir()
	dir := filepath.Join(outer, "volume")
	write(t, filepath.Join(dir, "real/file"), "")
	write(t, filepath.Join(outer, "volume-2/file"), "")
	for link, target := range map[string]string{
		"near": "real", "round": "../volume/near", "up": "..", "sibling": dir + "-2", "dangling": "../volume-2/new", "loop": "loop",
	} {
		check.Must(t, os.Symlink(target, filepath.Join(dir, link)))
	}
	for subPath, want := range map[string]string{
		".": ".", "real/file": "real/file", "round/file": "real/file", "near/new/deep": "real/new/deep",
		"up": "", "up/new": "", "sibling/file": "", "sibling/new": "", "dangling": "", "dangling/deep": "", "loop": "", "real/file/below": "",
	} {
		opened, err := openSubPath(dir, subPath)
		if (err != nil) != (want == "") {
			t.Errorf("%q gives the error %v", subPath, err)
		}
		if err == nil {
			got, errGot := opened.Stat()
			expected, errWant := os.Stat(filepath.Join(dir, want))
			check.Must(t, errors.Join(errGot, errWant, opened.Close()))
			check.Equal(t, subPath+" opens "+want, os.SameFile(got, expected), true)
		}
	}
	check.Equal(t, "what is beside the volume", append(names(t, outer), names(t, dir+"-2")...), []string{"volume", "volume-2", "file"})
}

func TestLinkSwappedInAfterTheCheck(t *testing.T) {
	for _, swapped := range []string{"a", "a/b"} {
		dir, outside := t.TempDir(), t.TempDir()
		check.Must(t, os.MkdirAll(filepath.Join(dir, "a/b"), 0o755))
		resolved, err := resolveWithin(dir, "a/b")
		check.Must(t, err)
		check.Must(t, errors.Join(os.RemoveAll(filepath.Join(dir, swapped)), os.Symlink(outside, filepath.Join(dir, swapped))))
		if _, err := openWithoutLinks(dir, resolved); !errors.Is(err, errLinkSwappedIn) {
			t.Errorf("with a link at %s, the error is %v", swapped, err)
		}
		check.Equal(t, "what was made outside", names(t, outside), nil)
	}
}
