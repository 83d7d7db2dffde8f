// Package exactmode creates files and directories with the permissions that it is
// given, whatever the umask. The umask belongs to the whole process, so a library
// can neither rely on it nor change it.
//
// What exists already is left as it is: its mode may be somebody's choice.
package exactmode

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// MkdirAll is like [os.MkdirAll]. Each directory that it makes gets perm.
func MkdirAll(path string, perm fs.FileMode) error {
	path = filepath.Clean(path)
	if isDir(path) {
		return nil
	}
	if parent := filepath.Dir(path); parent != path {
		if err := MkdirAll(parent, perm); err != nil {
			return err
		}
	}
	if err := os.Mkdir(path, perm); err != nil {
		if isDir(path) {
			return nil // Another caller was quicker.
		}
		return err
	}
	return addPermissions(path, perm)
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// addPermissions gives a new directory the bits that the umask took. It keeps a
// setgid bit that the directory inherited.
func addPermissions(path string, perm fs.FileMode) error {
	made, err := os.Lstat(path)
	if err != nil {
		return err
	}
	if made.Mode()&perm == perm {
		return nil
	}
	// A pod that can write to the parent could swap in a link, which os.Chmod would follow.
	dir, err := os.Open(path + string(filepath.Separator))
	if err != nil {
		return err
	}
	defer dir.Close()
	opened, err := dir.Stat()
	if err != nil {
		return err
	}
	if !os.SameFile(made, opened) {
		return fmt.Errorf("%s was replaced while it was being made", path)
	}
	return dir.Chmod(made.Mode() | perm)
}

// Touch makes an empty file with perm, unless something exists at path. A link that
// leads nowhere is followed. The file's directory must exist.
func Touch(path string, perm fs.FileMode) error {
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE|os.O_EXCL, perm)
	if err == nil {
		return errors.Join(file.Chmod(perm), file.Close())
	}
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	target, err := os.Readlink(path)
	if err != nil {
		return err
	}
	if !filepath.IsAbs(target) {
		// Not filepath.Join, which would resolve ".." without regard to links.
		dir, _ := filepath.Split(path)
		target = dir + target
	}
	return Touch(target, perm)
}
