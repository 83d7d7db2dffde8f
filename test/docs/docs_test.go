// Package docs holds the manual's Go code to code that is compiled, and its links to files.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	goBlock = regexp.MustCompile("(?ms)^[ \t]*```go(?:lang)?[ \t]*\n(.*?)^[ \t]*```")
	nolint  = regexp.MustCompile(`\s*//nolint:.*`)
)

// lines returns code without indentation or linter directives, each line between newlines.
func lines(code string) string {
	var b strings.Builder
	b.WriteByte('\n')
	for line := range strings.Lines(nolint.ReplaceAllString(code, "")) {
		b.WriteString(strings.TrimSpace(line) + "\n")
	}
	return b.String()
}

// sources returns the lines of each Go file that the build, or a test, compiles.
func sources(t *testing.T, repo fs.FS) (files []string) {
	err := fs.WalkDir(repo, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && name != "." && (entry.Name()[0] == '.' || entry.Name() == "testdata") {
			return fs.SkipDir
		}
		if path.Ext(name) != ".go" {
			return nil
		}
		code, err := fs.ReadFile(repo, name)
		if !strings.HasPrefix(string(code), "//go:build ignore") {
			files = append(files, lines(string(code)))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

// pages returns the text of each page of the manual.
func pages(t *testing.T, repo fs.FS) map[string]string {
	top, _ := fs.Glob(repo, "*.md") // Glob fails only on a bad pattern.
	manual, _ := fs.Glob(repo, "docs/*.md")
	texts := map[string]string{}
	for _, page := range slices.Concat(top, manual) {
		text, err := fs.ReadFile(repo, page)
		if err != nil {
			t.Fatal(err)
		}
		texts[page] = string(text)
	}
	return texts
}

func TestGoBlocksAreExcerptsOfCompiledCode(t *testing.T) {
	repo := os.DirFS("../..")
	files := sources(t, repo)
	blocks := 0
	for page, text := range pages(t, repo) {
		for _, block := range goBlock.FindAllStringSubmatch(text, -1) {
			blocks++
			excerpt := lines(block[1])
			if !slices.ContainsFunc(files, func(file string) bool { return strings.Contains(file, excerpt) }) {
				t.Errorf("%s: no Go file has these lines. Copy them from an example, or add one to test/docs:\n%s", page, block[1])
			}
		}
	}
	if blocks == 0 {
		t.Error("the manual has no Go blocks")
	}
}

var link = regexp.MustCompile(`\]\(([^)#:]+)[)#]`)

func TestLinksLeadToFiles(t *testing.T) {
	repo := os.DirFS("../..")
	for page, text := range pages(t, repo) {
		for _, target := range link.FindAllStringSubmatch(goBlock.ReplaceAllString(text, ""), -1) {
			if _, err := fs.Stat(repo, path.Join(path.Dir(page), target[1])); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}

var (
	tourStep = regexp.MustCompile("(?m)\\| \\[([^]]+\\.go)\\]\\([^)]+\\) \\| (`.*`) \\|$")
	word     = regexp.MustCompile(`\w+`)
)

func TestArchitectureNamesFunctionsInTheirFiles(t *testing.T) {
	repo := os.DirFS("../..")
	steps := tourStep.FindAllStringSubmatch(pages(t, repo)["docs/architecture.md"], -1)
	if len(steps) == 0 {
		t.Fatal("the page has no steps")
	}
	for _, step := range steps {
		code, err := fs.ReadFile(repo, step[1])
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range word.FindAllString(step[2], -1) {
			if !regexp.MustCompile(`(?m)^func (\(.*\) )?` + name + `\(`).Match(code) {
				t.Errorf("%s has no function %s", step[1], name)
			}
		}
	}
}
