// Package writable tells whether files could be made in a directory, without making one.
package writable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// Dir returns why this process could not make files in a directory, or make the
// directory and its parents if they are missing.
func Dir(path string) error {
	info, err := os.Stat(path)
	if parent := filepath.Dir(path); errors.Is(err, fs.ErrNotExist) && parent != path {
		if target, err := os.Readlink(path); err == nil {
			return fmt.Errorf("%s is a link to %s, which does not exist", path, target)
		}
		return Dir(parent)
	}
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return fmt.Errorf("%s is not a directory", path)
	}
	if err := access(path); err != nil {
		return fmt.Errorf("can't write to %s: %w", path, err)
	}
	return nil
}
