//go:build e2e

package release

import (
	"archive/zip"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	module = "github.com/nodekit/nodekit"
	// maxZipBytes is what everyone who imports a single package may have to download.
	maxZipBytes = 3 << 20
)

func TestModuleFromOutside(t *testing.T) {
	origin := publish(t)
	user := newUser(t, origin)

	// The go command refuses to make a zip with a bad file name, or two that differ only in case.
	t.Run("zip", func(t *testing.T) {
		var download struct{ Zip string }
		check.Must(t, json.Unmarshal([]byte(user.run(t, "go", "mod", "download", "-json", module+"@"+version)), &download))
		info, err := os.Stat(download.Zip)
		check.Must(t, err)
		if t.Logf("the zip has %d bytes", info.Size()); info.Size() > maxZipBytes {
			t.Errorf("that is more than %d", maxZipBytes)
		}

		// It drops, without a word, symbolic links and directories that have a go.mod.
		archive, err := zip.OpenReader(download.Zip)
		check.Must(t, err)
		defer archive.Close()
		for file := range strings.SplitSeq(strings.TrimSuffix(origin.run(t, "git", "ls-files", "-z"), "\x00"), "\x00") {
			_, err := fs.Stat(archive, module+"@"+version+"/"+file)
			if err != nil && !strings.HasPrefix(file, "tools/") && !strings.HasPrefix(file, "test/") {
				t.Errorf("the zip lacks %s", file)
			}
		}
	})

	t.Run("go get", func(t *testing.T) {
		project := shell{t.TempDir(), user.env}
		check.Must(t, os.CopyFS(project.dir, os.DirFS("testdata/probe")))
		project.run(t, "go", "mod", "init", "example.com/probe")
		project.run(t, "go", "get", module+"/prober")
		check.Equal(t, "the version required", project.run(t, "go", "list", "-m", module), module+" "+version)
		check.Equal(t, "the program's output", project.run(t, "go", "run", "."), "passed: true")
	})

	t.Run("go install", func(t *testing.T) {
		user.run(t, "go", "install", module+"/examples/nodeagent@latest")
		checkVersion(t, filepath.Join(user.dir, "nodeagent"))
	})
}

// publish commits the working tree to a new repository, and tags it.
func publish(t *testing.T) (origin shell) {
	t.Helper()
	tree, err := filepath.Abs(checkout)
	check.Must(t, err)
	origin = shell{t.TempDir(), []string{
		"GIT_CONFIG_GLOBAL=" + os.DevNull,
		"GIT_AUTHOR_NAME=test", "GIT_AUTHOR_EMAIL=test@example.com", "GIT_COMMITTER_NAME=test", "GIT_COMMITTER_EMAIL=test@example.com",
	}}
	origin.run(t, "git", "init", "--bare")
	origin.run(t, "git", "--work-tree="+tree, "add", "--all")
	origin.run(t, "git", "--work-tree="+tree, "commit", "--message=Release")
	origin.run(t, "git", "tag", version)
	return origin
}

// newUser returns a shell in which the go command fetches this module from origin with git, and
// installs programs in the shell's directory.
//
// Its module cache is its own, since the made-up version must not outlast the test, and the real one
// serves as its proxy. With the flags of tools/release, the build cache has the dependencies already.
func newUser(t *testing.T, origin shell) shell {
	t.Helper()
	home := t.TempDir()
	return shell{home, []string{
		"GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://" + origin.dir + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GONOPROXY=" + module, "GOSUMDB=off", "GOWORK=off",
		"GOPROXY=file://" + filepath.Join(shell{}.run(t, "go", "env", "GOMODCACHE"), "cache", "download"),
		"GOMODCACHE=" + filepath.Join(home, "modules"), "GOBIN=" + home,
		"CGO_ENABLED=0", "GOFLAGS=-trimpath -modcacherw",
	}}
}
