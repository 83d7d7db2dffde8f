package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path"
	"regexp"
	"strings"
)

// module is the code as it is now, compiled for Linux.
type module struct {
	path   string
	public []*types.Package
	// compiled imports the public packages and whatever they depend on.
	compiled types.Importer
}

// private matches the directories that hold no API.
var private = regexp.MustCompile(`^/(examples|test)(/|$)|/internal(/|$)`)

func loadModule(dir string) (*module, error) {
	paths, err := goList(dir, "-m")
	if err != nil {
		return nil, err
	}
	m := &module{path: paths[0]}
	if paths, err = goList(dir, "-find", "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./..."); err != nil {
		return nil, err
	}
	var public []string
	for _, importPath := range paths {
		if !private.MatchString(strings.TrimPrefix(importPath, m.path)) {
			public = append(public, importPath)
		}
	}

	lines, err := goList(dir, append([]string{"-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, public...)...)
	if err != nil {
		return nil, err
	}
	exportFiles := map[string]string{}
	for _, line := range lines {
		importPath, file, _ := strings.Cut(line, " ")
		exportFiles[importPath] = file
	}
	m.compiled = importer.ForCompiler(token.NewFileSet(), "gc", func(importPath string) (io.ReadCloser, error) {
		if exportFiles[importPath] == "" {
			return nil, errGone
		}
		return os.Open(exportFiles[importPath])
	})
	for _, importPath := range public {
		pkg, err := m.compiled.Import(importPath)
		if err != nil {
			return nil, err
		}
		m.public = append(m.public, pkg)
	}
	return m, nil
}

// goList returns the lines that go list prints.
func goList(dir string, args ...string) ([]string, error) {
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), "GOOS=linux", "GOWORK=off"), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list in %s: %w", dir, err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n"), nil
}

func (m *module) contains(importPath string) bool {
	return strings.HasPrefix(importPath+"/", m.path+"/")
}

// fileOf names a package's file in the baseline. The root package's is named after the module.
func (m *module) fileOf(importPath string) string {
	if importPath == m.path {
		return path.Base(m.path) + extension
	}
	return strings.TrimPrefix(importPath, m.path+"/") + extension
}

// packageOf is the inverse of fileOf.
func (m *module) packageOf(file string) string {
	if file == m.fileOf(m.path) {
		return m.path
	}
	return m.path + "/" + strings.TrimSuffix(file, extension)
}
