package source

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/fsnotify/fsnotify"
	"github.com/go-logr/logr"
)

// watcher says when the manifests may have changed. It watches their directory,
// the one in which that appears or is replaced, and those that links lead to.
type watcher struct {
	root   string
	notify *fsnotify.Watcher // nil if the kernel has none to spare, as are the channels
	events <-chan fsnotify.Event
	errors <-chan error

	// Events have paths without links in them, and so do these.
	dir     string            // root, if it is a directory
	entries map[string]string // what else matters, and the manifest that it is, or ""

	// left has the manifests that were deleted or moved away, even if they are back.
	left        map[string]bool
	justRenamed string
	// dirLeft says the same of the directory, since the last scan.
	dirLeft bool
	// replaced means that cover has found another directory than the time before.
	replaced, hasCovered bool
}

func newWatcher(log logr.Logger, root string) *watcher {
	w := &watcher{root: root, left: map[string]bool{}}
	notify, err := fsnotify.NewWatcher()
	if err != nil {
		log.Error(err, "Can't watch the static pod manifests; changes will be noticed late")
		return w
	}
	w.notify, w.events, w.errors = notify, notify.Events, notify.Errors
	return w
}

func (w *watcher) close() {
	if w.notify != nil {
		w.notify.Close()
	}
}

// cover adjusts the watches to the given manifests, and reports whether any is new.
func (w *watcher) cover(manifests []string) (grew bool, err error) {
	if w.notify == nil {
		return false, nil
	}
	lastDir := w.dir
	w.dir, w.entries = "", map[string]string{}
	w.follow(w.root)
	wanted := map[string]bool{}
	if info, err := os.Stat(w.root); err == nil && info.IsDir() {
		if w.dir, err = filepath.EvalSymlinks(w.root); err == nil {
			wanted[w.dir] = true
		}
	}
	// Files that left with their whole directory were not taken out to restart their pods.
	if w.dir != lastDir || w.dirLeft {
		clear(w.left)
		w.replaced = w.replaced || w.hasCovered
		w.dirLeft = false
	}
	w.hasCovered = true
	for _, path := range manifests {
		w.follow(path)
	}
	for _, path := range manifests {
		w.entries[firstEntry(path)] = path
	}
	for entry := range w.entries {
		wanted[filepath.Dir(entry)] = true
	}

	watched := w.notify.WatchList()
	for _, dir := range watched {
		if !wanted[dir] {
			_ = w.notify.Remove(dir) // it may have gone by itself
		}
	}
	for dir := range wanted {
		// Add is repeated since the directory may be another by now.
		if addErr := w.notify.Add(dir); addErr != nil && !errors.Is(addErr, fs.ErrNotExist) {
			err = fmt.Errorf("%s: %w", dir, addErr)
		}
		grew = grew || !slices.Contains(watched, dir)
	}
	return grew, err
}

// takeReplacement reports whether the directory has been replaced since the last call.
func (w *watcher) takeReplacement() bool {
	replaced := w.replaced
	w.replaced = false
	return replaced
}

// follow adds path to the entries, and each link on the way from there.
func (w *watcher) follow(path string) {
	for {
		entry := firstEntry(path)
		if _, known := w.entries[entry]; known {
			return
		}
		w.entries[entry] = ""
		target, err := os.Readlink(entry)
		if err != nil {
			return
		}
		if path = target; !filepath.IsAbs(target) {
			path = filepath.Join(filepath.Dir(entry), target)
		}
	}
}

// firstEntry resolves the links in the directory of path. If that doesn't exist,
// it returns the first of its ancestors that would have to appear.
func firstEntry(path string) string {
	for {
		parent := filepath.Dir(path)
		if resolved, err := filepath.EvalSymlinks(parent); err == nil {
			return filepath.Join(resolved, filepath.Base(path))
		} else if parent == path {
			return path
		}
		path = parent
	}
}

// note takes in an event, and reports whether it calls for a scan.
func (w *watcher) note(event fsnotify.Event) bool {
	name, renamed := filepath.Clean(event.Name), w.justRenamed
	w.justRenamed = ""
	manifest, matters := w.entries[name]
	switch {
	case name == w.dir && event.Has(fsnotify.Remove|fsnotify.Rename):
		w.dirLeft = true
	case manifest != "" && event.Has(fsnotify.Remove):
		w.left[manifest] = true
	case manifest != "" && event.Has(fsnotify.Rename) && !w.left[manifest]:
		w.left[manifest], w.justRenamed = true, manifest
	case renamed != "" && event.Has(fsnotify.Create) && isStray(name):
		delete(w.left, renamed) // it became an editor's backup
	}
	return matters || name == w.dir || filepath.Dir(name) == w.dir
}
