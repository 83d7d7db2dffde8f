package source

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"
)

const (
	maxManifestSize = 10 << 20
	// writerGrace is how long after its last write an open file is taken to be
	// complete all the same, for a program may never close it.
	writerGrace = time.Minute
)

var (
	errTooLarge     = fmt.Errorf("the manifest is larger than %d MiB", maxManifestSize>>20)
	errBeingWritten = errors.New("the file is still open for writing")
)

// strayName matches what editors, patch and package managers leave beside a file.
var strayName = regexp.MustCompile(`(?i)^\.|^#.*#$|~$|___jb_(tmp|old)___$|^4913$|` +
	`\.(sw[a-px]|bak|backup|bkp|old|orig|rej|save|te?mp|part|rpm(new|orig|save)|(dpkg|ucf)-[a-z]+)([-_.]?[0-9][-_.:T0-9]*)?$`)

func isStray(path string) bool { return strayName.MatchString(filepath.Base(path)) }

// isHidden reports whether even a kubelet skips the file.
func isHidden(path string) bool { return strings.HasPrefix(filepath.Base(path), ".") }

// listFiles returns the files that root stands for: none if it doesn't exist. Of those in
// a directory, it returns the ones that are wanted, by name.
func listFiles(root string, wanted func(path string) bool) ([]string, error) {
	info, err := os.Stat(root)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.IsDir():
		return []string{root}, nil
	}
	entries, err := os.ReadDir(root)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, entry := range entries {
		path := filepath.Join(root, entry.Name())
		if !wanted(path) {
			continue
		}
		if target, err := os.Stat(path); err != nil || !target.IsDir() {
			paths = append(paths, path)
		}
	}
	return paths, nil
}

func readManifest(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errors.New("it is not a regular file")
	case info.Size() > maxManifestSize:
		return nil, errTooLarge
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // it may be a pipe by now
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if time.Since(info.ModTime()).Abs() < writerGrace && hasWriter(file) {
		return nil, errBeingWritten
	}
	content, err := io.ReadAll(io.LimitReader(file, maxManifestSize+1))
	if len(content) > maxManifestSize {
		return nil, errTooLarge
	}
	return content, err
}
