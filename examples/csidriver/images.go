package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// idPattern matches what volumeID returns. No other ID gets into a path.
var idPattern = regexp.MustCompile(`^vol-[0-9a-f]{32}$`)

// volumeID depends only on the name, so that a repeated CreateVolume finds the same volume.
func volumeID(name string) string {
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("vol-%x", sum[:16])
}

// images is the directory that holds a file for each volume.
type images struct{ dir string }

// image is a volume's file.
type image struct {
	path string
	size int64
}

func openImages(dir string) (images, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return images{}, err
	}
	return images{dir: dir}, os.MkdirAll(dir, 0o700)
}

func (s images) path(id string) string { return filepath.Join(s.dir, id+".img") }

// find returns a volume's file. Its errors have gRPC codes: NotFound if there is no such volume.
func (s images) find(id string) (image, error) {
	if id == "" {
		return image{}, missing("volume_id")
	}
	if !idPattern.MatchString(id) {
		return image{}, status.Errorf(codes.NotFound, "%q is not the ID of a volume of this driver", id)
	}
	info, err := os.Stat(s.path(id))
	if errors.Is(err, fs.ErrNotExist) {
		return image{}, status.Errorf(codes.NotFound, "there is no volume %s", id)
	}
	if err != nil {
		return image{}, internal(err)
	}
	return image{path: s.path(id), size: info.Size()}, nil
}

// create makes a sparse file, which gets its name only once it has its size.
func (s images) create(id string, size int64) error {
	unfinished := s.path(id) + ".new"
	if err := os.WriteFile(unfinished, nil, 0o600); err != nil {
		return err
	}
	if err := os.Truncate(unfinished, size); err != nil {
		return errors.Join(err, os.Remove(unfinished))
	}
	if err := flush(unfinished); err != nil {
		return err
	}
	if err := os.Rename(unfinished, s.path(id)); err != nil {
		return err
	}
	return flush(s.dir)
}

// grow never shrinks the file.
func (i *image) grow(size int64) error {
	if size <= i.size {
		return nil
	}
	if err := os.Truncate(i.path, size); err != nil {
		return err
	}
	i.size = size
	return flush(i.path)
}

// flush makes a file or directory outlast a power cut.
func flush(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
