// Package dirlist lists directories that may be missing, or very large.
package dirlist

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// AtDepth lists the paths at a depth below dir, which need not exist. It
// follows no link on the way.
func AtDepth(dir string, depth int) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var paths []string
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if depth == 1 {
			paths = append(paths, path)
		} else if entry.IsDir() {
			deeper, deeperErr := AtDepth(path, depth-1)
			paths, err = append(paths, deeper...), errors.Join(err, deeperErr)
		}
	}
	return paths, err
}

// EachName visits a directory's entries, holding few in memory at a time.
func EachName(ctx context.Context, dir *os.File, visit func(name string) error) error {
	for ctx.Err() == nil {
		names, err := dir.Readdirnames(1024)
		for _, name := range names {
			if err := visit(name); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}
