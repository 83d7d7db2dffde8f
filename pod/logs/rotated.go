package logs

import (
	"compress/gzip"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// The kubelet's suffixes to a log's name.
const (
	rotatedLayout = "20060102-150405"
	gzipSuffix    = ".gz"
	tempSuffix    = ".tmp"
)

// rotatedFiles lists the earlier files of the log at path, oldest first.
func rotatedFiles(path string) ([]string, error) {
	dir, name := filepath.Split(path)
	entries, err := os.ReadDir(filepath.Clean(dir))
	var files []string
	for _, entry := range entries {
		suffix, ok := strings.CutPrefix(entry.Name(), name+".")
		stamp, _, _ := strings.Cut(suffix, ".")
		if _, err := time.Parse(rotatedLayout, stamp); ok && err == nil && entry.Type().IsRegular() {
			files = append(files, dir+entry.Name())
		}
	}
	return files, err
}

// rotatedStamps lists the stamps of the log's earlier files that are later than after, oldest
// first. It leaves out a compression's temporary file, whose source is still there.
func rotatedStamps(path, after string) ([]string, error) {
	files, err := rotatedFiles(path)
	var stamps []string
	for _, file := range files {
		stamp := strings.TrimSuffix(file[len(path)+1:], gzipSuffix)
		if len(stamp) == len(rotatedLayout) && stamp > after {
			stamps = append(stamps, stamp)
		}
	}
	return slices.Compact(stamps), err
}

// nextRotatedName returns the name under which to set a log aside. Names give the files'
// order, so after the clock is set back they count on from the newest.
func nextRotatedName(path string, now time.Time) string {
	name := path + "." + now.Format(rotatedLayout)
	files, _ := rotatedFiles(path) // Tidying up reports the error.
	if len(files) == 0 {
		return name
	}
	newest := files[len(files)-1][:len(name)]
	if newest <= name {
		return name
	}
	stamp, _ := time.Parse(rotatedLayout, newest[len(path)+1:]) // rotatedFiles has checked it.
	return path + "." + stamp.Add(time.Second).Format(rotatedLayout)
}

// tidyRotated leaves the newest keep of a log's earlier files, all but the
// newest compressed.
func tidyRotated(path string, keep int) error {
	files, err := rotatedFiles(path)
	if err != nil {
		return err
	}
	var errs []error
	var kept []string
	for _, file := range slices.Backward(files) {
		// A compression that was cut short leaves a temporary file, or its source.
		leftOver := strings.HasSuffix(file, tempSuffix) || slices.Contains(kept, file+gzipSuffix)
		if leftOver || len(kept) == keep {
			errs = append(errs, os.Remove(file))
		} else {
			kept = append(kept, file)
		}
	}
	for i, file := range kept {
		if i > 0 && !strings.HasSuffix(file, gzipSuffix) {
			errs = append(errs, compress(file))
		}
	}
	return errors.Join(errs...)
}

// compress replaces a file with a gzipped copy that has the same permissions.
func compress(path string) error {
	plain, err := os.Open(path)
	if err != nil {
		return err
	}
	defer plain.Close()
	info, err := plain.Stat()
	if err != nil {
		return err
	}
	temp, err := os.OpenFile(path+tempSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, info.Mode().Perm())
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	zipper := gzip.NewWriter(temp)
	_, err = io.Copy(zipper, plain)
	if err := errors.Join(err, zipper.Close(), temp.Sync(), temp.Close()); err != nil {
		return err
	}
	if err := os.Rename(temp.Name(), path+gzipSuffix); err != nil {
		return err
	}
	return os.Remove(path)
}
