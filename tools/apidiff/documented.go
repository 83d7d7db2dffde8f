package main

import (
	"errors"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// documentedPrefix begins the line of a baseline file that lists the names which the docs show.
const documentedPrefix = "// Documented:"

var (
	identifier = regexp.MustCompile(`\w+`)
	// userDoc matches the manual, the packages' guides and examples, and the example programs.
	userDoc = regexp.MustCompile(`^(README\.md|docs/.*\.md|(examples|test/users)/.*\.go)$|(^|/)(doc|example_test)\.go$`)
)

// words is a set of identifiers.
type words map[string]bool

func (w words) add(text string) words {
	for _, word := range identifier.FindAllString(text, -1) {
		w[word] = true
	}
	return w
}

// wordsOfDocs returns every word in the module's user docs. A name that two packages
// share counts as shown for both, which errs towards the user.
func wordsOfDocs(moduleDir string) (words, error) {
	shown, root := words{}, os.DirFS(moduleDir)
	err := fs.WalkDir(root, ".", func(file string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && file != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if !userDoc.MatchString(file) {
			return nil
		}
		text, err := fs.ReadFile(root, file)
		shown.add(string(text))
		return err
	})
	return shown, err
}

// markDocumented appends to each file the list of its names that are shown. The list is
// recorded because a change that breaks a name also takes it out of the docs.
func (b baseline) markDocumented(shown words) {
	for file, source := range b {
		names := slices.Sorted(maps.Keys(words{}.add(source)))
		names = slices.DeleteFunc(names, func(name string) bool { return !token.IsExported(name) || !shown[name] })
		b[file] = source + "\n" + strings.Join(slices.Insert(names, 0, documentedPrefix), " ") + "\n"
	}
}

func (b baseline) documented(file string) words {
	_, names, _ := strings.Cut(b[file], documentedPrefix)
	return words{}.add(names)
}

// A breakage is one incompatible change.
type breakage struct {
	// file is the baseline's for the package.
	file, importPath string
	// message is in apidiff's words, such as "Options.Retries: removed".
	message string
	// wholePackage means that the message is about no one name.
	wholePackage bool
}

// name returns what a user's program would have to mention to be broken.
func (b breakage) name() string {
	if b.wholePackage {
		return path.Base(b.importPath)
	}
	subject, change, _ := strings.Cut(b.message, ":")
	subject, _, _ = strings.Cut(subject, ",") // as in "Store.Get, method set of Store"
	names := identifier.FindAllString(subject, -1)
	if strings.HasPrefix(change, " added") {
		return names[0] // A new method breaks those who implement the interface.
	}
	return names[len(names)-1]
}

// unexplained returns a line for each breakage of a documented name that the first section
// of CHANGELOG.md does not mention.
func (b baseline) unexplained(breakages []breakage, moduleDir string) (lines []string, err error) {
	changelog, err := os.ReadFile(filepath.Join(moduleDir, "CHANGELOG.md"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	_, sections, _ := strings.Cut(string(changelog), "\n## ")
	latest, _, _ := strings.Cut(sections, "\n## ")
	explained := words{}.add(latest)
	for _, broken := range breakages {
		isDocumented := broken.wholePackage || b.documented(broken.file)[broken.name()]
		if isDocumented && !explained[broken.name()] {
			lines = append(lines, broken.importPath+": "+broken.message)
		}
	}
	return lines, nil
}
