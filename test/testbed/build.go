package testbed

import (
	"fmt"
	"path/filepath"
	"slices"
	"sync"
)

// guestPrograms are what the host builds for the guest, which has neither Go nor the repository.
var guestPrograms = []string{loopDriverPackage}

// builds maps a package to the function that builds it once.
var builds sync.Map

// Build returns the path of a program of this repository, such as "./examples/csidriver", which it
// builds on first use. A guest has only that example.
func Build(t TB, pkg string) string {
	t.Helper()
	mustBeInside(t)
	if InGuest() {
		if !slices.Contains(guestPrograms, pkg) {
			t.Fatalf("testbed: a guest has only %q; add %s to guestPrograms", guestPrograms, pkg)
		}
		return filepath.Join(guestDisk, filepath.Base(pkg))
	}
	once, _ := builds.LoadOrStore(pkg, sync.OnceValues(func() (string, error) { return build(pkg) }))
	path, err := once.(func() (string, error))()
	must(t, err)
	return path
}

// build builds into .tools, where an unchanged program needs no linking, and takes a copy, so
// that another bed's build cannot change the program in the middle of a test.
func build(pkg string) (string, error) {
	const script = `go build -o "$1" "$0" && cp "$1" "$2"`
	name := filepath.Base(pkg)
	path := filepath.Join(bed.Dir, name)
	cmd := command("flock", ".tools/"+name+".lock", "sh", "-c", script, pkg, ".tools/bin/"+name, path)
	cmd.dir, cmd.env, cmd.unhurried = bed.repo, []string{"GOPROXY=off"}, true
	if _, err := cmd.output(); err != nil {
		return "", fmt.Errorf("building %s (if a module is missing, run 'go mod download'): %w", pkg, err)
	}
	return path, nil
}
