package volume

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/nodekit/nodekit/internal/exactmode"
)

// maxPath is Linux's PATH_MAX.
const maxPath = 4096

var errOutsideVolume = errors.New("it leads out of the volume")

// plainSubPath returns the path of a part of a volume, for a manager that can't mount
// it. What is missing is made, as directories with the mode of the volume's.
func plainSubPath(volume, subPath string) (string, error) {
	volume, err := filepath.EvalSymlinks(volume)
	if err != nil {
		return "", err
	}
	resolved, err := resolveWithin(volume, subPath)
	if err != nil {
		return "", err
	}
	path := filepath.Join(volume, resolved)
	info, err := os.Stat(volume)
	if err != nil || exists(path) {
		return path, err
	}
	return path, exactmode.MkdirAll(path, info.Mode().Perm())
}

// resolveWithin returns subPath with the links in its existing part resolved.
func resolveWithin(volume, subPath string) (string, error) {
	existing, missing := filepath.Join(volume, subPath), ""
	if len(existing) >= maxPath {
		return "", syscall.ENAMETOOLONG
	}
	for existing != volume && !exists(existing) {
		existing, missing = filepath.Dir(existing), filepath.Join(filepath.Base(existing), missing)
	}
	existing, err := filepath.EvalSymlinks(existing)
	if err != nil {
		return "", err
	}
	resolved, err := filepath.Rel(volume, filepath.Join(existing, missing))
	if err != nil || !filepath.IsLocal(resolved) {
		return "", errOutsideVolume
	}
	return resolved, nil
}

// withoutPath drops the path from an error. It may come from a secret variable,
// or tell a pod where a link on the host leads.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return os.NewSyscallError(pathErr.Op, pathErr.Err)
	}
	return err
}
