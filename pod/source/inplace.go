package source

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// maxLinks is as many as the kernel follows in one path.
const maxLinks = 40

// inPlaceSince returns when an absolute path may last have come to lead to other content: when
// its file was written or moved there, or a link or a directory on the way was put in place.
func inPlaceSince(path string) (time.Time, error) {
	var latest time.Time
	pending := []string{path}
	for links := 0; len(pending) > 0; {
		path, pending = pending[0], pending[1:]
		parent := filepath.Dir(path)
		if parent == path {
			continue
		}
		pending = append(pending, parent)
		info, err := os.Lstat(path)
		if err != nil {
			return time.Time{}, err
		}
		if at := placedAt(path, info); at.After(latest) {
			latest = at
		}
		if info.Mode()&fs.ModeSymlink == 0 {
			continue
		}
		if links++; links > maxLinks {
			return time.Time{}, syscall.ELOOP
		}
		target, err := linkTarget(path)
		if err != nil {
			return time.Time{}, err
		}
		pending = append(pending, target)
	}
	return latest, nil
}

// placedAt is inPlaceSince for the last element of a path alone.
func placedAt(path string, info fs.FileInfo) time.Time {
	changed := changeTime(info)
	if !info.IsDir() {
		return changed
	}
	// A directory's change time also moves when an entry comes or goes, as they do all
	// the time in /etc. But then its modification time moves with it.
	if changed.Equal(info.ModTime()) {
		return time.Time{}
	}
	// It was moved, or got another mode or owner. A move would show in its parent too.
	if parent, err := os.Stat(filepath.Dir(path)); err == nil && changeTime(parent).Before(changed) {
		return changeTime(parent)
	}
	return changed
}

func linkTarget(link string) (string, error) {
	target, err := os.Readlink(link)
	if err != nil || filepath.IsAbs(target) {
		return filepath.Clean(target), err
	}
	dir, err := filepath.EvalSymlinks(filepath.Dir(link))
	return filepath.Join(dir, target), err
}
