package statefile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Remove deletes the file, and any copy of it that was damaged or never completed.
func (f File[T]) Remove() error {
	dir, name := filepath.Split(f.Path)
	var failure error
	for _, path := range []string{f.Path, f.Path + ".damaged", filepath.Join(dir, "."+name+".new")} {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			failure = errors.Join(failure, err)
		}
	}
	return failure
}

// Erase is [File.Remove] for a file that must not come back after a power cut.
func (f File[T]) Erase() error {
	if err := f.Remove(); err != nil {
		return err
	}
	if err := SyncDir(filepath.Dir(f.Path)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
