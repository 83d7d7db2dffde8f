package main

import (
	"errors"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
)

// extension is not .go, which the go command would try to compile.
const extension = ".txt"

var errGone = errors.New("the package is gone")

// baseline maps file names to the declarations of one package each.
type baseline map[string]string

// readBaseline takes a missing directory for an empty baseline.
func readBaseline(dir string) (baseline, error) {
	b, root := baseline{}, os.DirFS(dir)
	err := fs.WalkDir(root, ".", func(file string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(file, extension) {
			return err
		}
		content, err := fs.ReadFile(root, file)
		b[file] = string(content)
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return b, nil
	}
	return b, err
}

// replace writes b to dir, which holds old.
func (b baseline) replace(dir string, old baseline) error {
	for file := range old {
		if _, kept := b[file]; !kept {
			if err := os.Remove(filepath.Join(dir, file)); err != nil {
				return err
			}
		}
	}
	for file, content := range b {
		file = filepath.Join(dir, file)
		if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(file, []byte(content), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// brokenBy returns the incompatible changes from b to m.
func (b baseline) brokenBy(m *module) ([]breakage, error) {
	var breaks []breakage
	recorded := &baselineImporter{baseline: b, module: m, checked: map[string]*types.Package{}}
	for _, file := range slices.Sorted(maps.Keys(b)) {
		importPath := m.packageOf(file)
		now, err := m.compiled.Import(importPath)
		if errors.Is(err, errGone) {
			breaks = append(breaks, breakage{file: file, importPath: importPath, message: "removed", wholePackage: true})
			continue
		} else if err != nil {
			return nil, err
		}
		// The baseline stops compiling if a dependency's type that it names has gone.
		before, err := recorded.Import(importPath)
		if err != nil {
			breaks = append(breaks, breakage{file: file, importPath: importPath, message: err.Error(), wholePackage: true})
			continue
		}
		for _, change := range apidiff.Changes(before, now).Changes {
			if !change.Compatible {
				breaks = append(breaks, breakage{file: file, importPath: importPath, message: change.Message})
			}
		}
	}
	return breaks, nil
}

// baselineImporter imports the module's packages from the baseline, and all others as they are now.
type baselineImporter struct {
	baseline baseline
	module   *module
	checked  map[string]*types.Package
}

func (i *baselineImporter) Import(importPath string) (*types.Package, error) {
	if !i.module.contains(importPath) {
		return i.module.compiled.Import(importPath)
	}
	if pkg := i.checked[importPath]; pkg != nil {
		return pkg, nil
	}
	name, positions := i.module.fileOf(importPath), token.NewFileSet()
	file, err := parser.ParseFile(positions, "api/"+name, i.baseline[name], parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	config := types.Config{Importer: i, IgnoreFuncBodies: true}
	pkg, err := config.Check(importPath, positions, []*ast.File{file}, nil)
	if err != nil {
		return nil, err
	}
	i.checked[importPath] = pkg
	return pkg, nil
}
