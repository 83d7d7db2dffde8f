package criruntime

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// inventory knows each pod's directories and log links, so that removing a pod
// costs no listing of all the others'. Some of them may no longer exist.
type inventory struct {
	mu   sync.Mutex
	pods map[types.UID]*podFiles

	// loading guards loaded, which says that pods has what earlier agents left.
	loading sync.Mutex
	loaded  bool
}

type podFiles struct {
	// dirs has several if a static pod was renamed and kept its UID.
	dirs  map[podPaths]bool
	links map[logLink]bool
}

// add records a pod's directories, and links that lead into them.
func (v *inventory) add(paths podPaths, links ...logLink) {
	v.mu.Lock()
	defer v.mu.Unlock()
	files := v.pods[paths.uid]
	if files == nil {
		files = &podFiles{dirs: map[podPaths]bool{}, links: map[logLink]bool{}}
		v.pods[paths.uid] = files
	}
	files.dirs[paths] = true
	for _, link := range links {
		files.links[link] = true
	}
}

func (v *inventory) get(uid types.UID) (dirs []podPaths, links []logLink) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if files := v.pods[uid]; files != nil {
		dirs, links = slices.Collect(maps.Keys(files.dirs)), slices.Collect(maps.Keys(files.links))
	}
	return dirs, links
}

func (v *inventory) forgetLink(uid types.UID, link logLink) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if files := v.pods[uid]; files != nil {
		delete(files.links, link)
	}
}

func (v *inventory) forgetPod(uid types.UID) {
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.pods, uid)
}

// ListLeftovers implements [nodekit.LeftoverLister]: it names the pods that have logs, or links to them.
func (r *Runtime) ListLeftovers(context.Context) ([]types.UID, error) {
	if err := r.loadInventory(); err != nil {
		return nil, err
	}
	r.inventory.mu.Lock()
	defer r.inventory.mu.Unlock()
	return slices.Collect(maps.Keys(r.inventory.pods)), nil
}

// loadInventory adds the files of earlier agents, unless it has done so.
func (r *Runtime) loadInventory() error {
	v := &r.inventory
	v.loading.Lock()
	defer v.loading.Unlock()
	if v.loaded {
		return nil
	}
	dirs, err := entriesOf(r.opts.PodLogsDir)
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		if paths, ok := r.pathsOfLogs(dir.Name()); ok && dir.IsDir() && !hasOtherOwner(paths.logs, r.opts.RootDir) {
			v.add(paths)
		}
	}
	links, _ := entriesOf(r.opts.LogLinksDir) // Pods come and go even where links can't be made.
	logsPrefix := filepath.Clean(r.opts.PodLogsDir) + string(filepath.Separator)
	for _, entry := range links {
		link := logLink{path: filepath.Join(r.opts.LogLinksDir, entry.Name())}
		link.target, _ = os.Readlink(link.path) // What is no link leads to no pod.
		below, ours := strings.CutPrefix(link.target, logsPrefix)
		dir, _, _ := strings.Cut(below, string(filepath.Separator))
		if paths, ok := r.pathsOfLogs(dir); ok && ours && !hasOtherOwner(paths.logs, r.opts.RootDir) {
			v.add(paths, link)
		}
	}
	v.loaded = true
	return nil
}

// entriesOf takes a missing directory for an empty one.
func entriesOf(dir string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return entries, err
}
