package server

import (
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"syscall"
)

// A logDir is the node's log directory, as a file system that nothing leads out of.
// Whoever can write there, such as a log shipper's pod, could otherwise read any file of
// the node through a link.
type logDir string

// Open implements [http.FileSystem]. It opens only directories and regular files.
func (d logDir) Open(name string) (http.File, error) {
	name = filepath.FromSlash(path.Join(".", name))
	if !filepath.IsLocal(name) {
		return nil, fs.ErrNotExist
	}
	root, err := os.OpenRoot(string(d))
	if err != nil {
		return nil, err
	}
	defer root.Close()

	info, err := root.Stat(name)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	if err != nil {
		// A Root follows no absolute link, and those in /var/log/containers are absolute.
		if name, err = d.resolve(name); err == nil {
			info, err = root.Stat(name)
		}
	}
	if err != nil {
		return nil, fs.ErrNotExist // The cause would tell what there is outside.
	}
	if !info.Mode().IsRegular() && !info.IsDir() {
		return nil, fs.ErrPermission
	}
	// It may have become a pipe since, whose opening would wait for a writer.
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	return file, nil
}

// resolve returns where a name's links lead, relative to the directory. That may be outside.
func (d logDir) resolve(name string) (string, error) {
	dir, err := filepath.EvalSymlinks(string(d))
	if err != nil {
		return "", err
	}
	target, err := filepath.EvalSymlinks(filepath.Join(dir, name))
	if err != nil {
		return "", err
	}
	return filepath.Rel(dir, target)
}
