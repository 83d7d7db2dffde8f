// Apidiff holds a module's public packages to a committed baseline.
//
//	apidiff [-w] MODULE_DIR
//
// The baseline, in MODULE_DIR/api, is the packages' exported declarations as Go source, so that a
// change to it can be reviewed. golang.org/x/exp/apidiff decides what is incompatible.
//
// A name that the user docs show may break only if the first section of CHANGELOG.md mentions it.
// Any other name may change freely. Every change must be recorded in the baseline, which -w does.
package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
)

func main() {
	write := flag.Bool("w", false, "record the changes in the baseline")
	flag.Parse()
	if flag.NArg() != 1 {
		fmt.Fprintln(os.Stderr, "usage: apidiff [-w] MODULE_DIR")
		os.Exit(2)
	}
	if err := run(flag.Arg(0), *write); err != nil {
		fmt.Fprintln(os.Stderr, "apidiff:", err)
		os.Exit(1)
	}
}

var (
	errIncompatible = errors.New("these changes break documented names, and CHANGELOG.md has no upgrade step for them")
	errStale        = errors.New("the baseline is out of date; run 'make api'")
)

func run(moduleDir string, write bool) error {
	dir := filepath.Join(moduleDir, "api")
	m, err := loadModule(moduleDir)
	if err != nil {
		return err
	}
	committed, err := readBaseline(dir)
	if err != nil {
		return err
	}
	breaks, err := committed.brokenBy(m)
	if err != nil {
		return err
	}
	unexplained, err := committed.unexplained(breaks, moduleDir)
	if err != nil {
		return err
	}
	if len(unexplained) > 0 {
		return fmt.Errorf("%w:\n\t%s", errIncompatible, strings.Join(unexplained, "\n\t"))
	}
	current, err := declarations(m)
	if err != nil {
		return err
	}
	shown, err := wordsOfDocs(moduleDir)
	if err != nil {
		return err
	}
	current.markDocumented(shown)
	switch {
	case write:
		return current.replace(dir, committed)
	case !maps.Equal(current, committed):
		return errStale
	}
	return nil
}
