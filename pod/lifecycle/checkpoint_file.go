package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/statefile"
)

const checkpointExtension = ".json"

// checkpointDir holds a file for each pod that has a checkpoint.
type checkpointDir struct {
	// path is empty if checkpoints are kept only in memory.
	path string

	mu sync.Mutex
	// inherited are an earlier agent's checkpoints that no worker has taken yet.
	// A damaged one is nil.
	inherited map[types.UID]*checkpoint
}

// load reads what an earlier agent left.
func (d *checkpointDir) load(log logr.Logger) error {
	d.inherited = map[types.UID]*checkpoint{}
	uids, err := d.list()
	if err != nil {
		return err
	}
	for uid := range uids {
		if d.inherited[uid], err = d.fileOf(uid).Load(log); err != nil {
			return err
		}
	}
	return nil
}

// CheckStart returns the error that the pods' checkpoints would cause in [Manager.Run]. It changes nothing.
func (m *Manager) CheckStart(context.Context) error {
	uids, err := m.checkpoints.list()
	for _, uid := range sets.List(uids) {
		err = errors.Join(err, m.checkpoints.fileOf(uid).Check())
	}
	finished := finishedJobs{path: m.finished.path}
	return errors.Join(err, finished.load())
}

// list returns the pods that have a checkpoint.
func (d *checkpointDir) list() (sets.Set[types.UID], error) {
	if d.path == "" {
		return nil, nil
	}
	entries, err := os.ReadDir(d.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	uids := sets.New[types.UID]()
	for _, entry := range entries {
		// A file that was set aside, or never completed, also names its pod.
		if name, _, ours := strings.Cut(strings.TrimPrefix(entry.Name(), "."), checkpointExtension); ours {
			uids.Insert(types.UID(name))
		}
	}
	return uids, nil
}

func (d *checkpointDir) fileOf(uid types.UID) statefile.File[*checkpoint] {
	return statefile.File[*checkpoint]{Path: filepath.Join(d.path, string(uid)+checkpointExtension), Version: checkpointVersion}
}

// unclaimed returns the pods that have an earlier agent's checkpoint and no worker.
func (d *checkpointDir) unclaimed() []types.UID {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.inherited))
}

// open returns the checkpoint for one life of a pod. If no earlier agent left one, it
// begins as fallback, which may be nil. It does no I/O.
func (d *checkpointDir) open(uid types.UID, fallback *checkpoint) *checkpointFile {
	d.mu.Lock()
	defer d.mu.Unlock()
	inherited, onDisk := d.inherited[uid]
	delete(d.inherited, uid)
	f := &checkpointFile{wanted: cmp.Or(inherited, fallback), saved: inherited, onDisk: onDisk, writing: make(chan struct{}, 1)}
	// A pod whose UID can't be a file name gets no other files either, and fails for that.
	if d.path != "" && poddir.CheckName(string(uid)) == nil {
		f.file = d.fileOf(uid)
	}
	return f
}

// checkpointFile keeps one pod's checkpoint. It is safe for concurrent use, and
// only save and remove wait for the disk.
type checkpointFile struct {
	// file has no path if the checkpoint is kept only in memory.
	file statefile.File[*checkpoint]
	// writing holds an element during a write, and guards onDisk.
	writing chan struct{}
	// onDisk says that there may be files to remove.
	onDisk bool

	mu sync.Mutex
	// wanted is nil while the pod has no checkpoint.
	wanted, saved *checkpoint
}

// isDurable reports whether a saved checkpoint outlives the agent.
func (f *checkpointFile) isDurable() bool { return f.file.Path != "" }

// get returns the newest checkpoint, saved or not, and whether there is one.
func (f *checkpointFile) get() (checkpoint, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.wanted == nil {
		return checkpoint{}, false
	}
	return *f.wanted, true
}

// set replaces all but the starts. Unless required, an empty checkpoint makes no file.
func (f *checkpointFile) set(next checkpoint, required bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var current checkpoint
	if f.wanted != nil {
		current = *f.wanted
	}
	next.Starts = current.Starts
	missing := required && f.wanted == nil
	if missing || !reflect.DeepEqual(next, current) {
		f.wanted = &next
	}
}

// setStart records the start of a container, and returns a function that takes that back.
func (f *checkpointFile) setStart(name string, start startRecord) (undo func()) {
	var before startRecord
	var existed bool
	f.editStarts(func(starts map[string]startRecord) {
		before, existed = starts[name]
		starts[name] = start
	})
	return func() {
		f.editStarts(func(starts map[string]startRecord) {
			delete(starts, name)
			if existed {
				starts[name] = before
			}
		})
	}
}

func (f *checkpointFile) editStarts(edit func(map[string]startRecord)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var next checkpoint
	if f.wanted != nil {
		next = *f.wanted
	}
	starts := map[string]startRecord{}
	maps.Copy(starts, next.Starts)
	edit(starts)
	next.Starts = starts
	f.wanted = &next
}

// unsaved returns the checkpoint that the file lacks, or nil.
func (f *checkpointFile) unsaved() *checkpoint {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.file.Path == "" || f.wanted == f.saved {
		return nil
	}
	return f.wanted
}

// save returns nil once all that was set before the call is on the disk.
func (f *checkpointFile) save() error {
	f.writing <- struct{}{}
	defer func() { <-f.writing }()
	next := f.unsaved()
	if next == nil {
		return nil
	}
	f.onDisk = true
	// Pods are evicted when the disk is full, so that is when a checkpoint matters most.
	if err := f.file.Save(next); err != nil && f.file.Overwrite(next) != nil {
		return fmt.Errorf("saving the pod's checkpoint: %w", err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.saved = next
	return nil
}

// remove deletes the checkpoint at the end of the pod's life.
func (f *checkpointFile) remove() error {
	f.writing <- struct{}{}
	defer func() { <-f.writing }()
	f.mu.Lock()
	f.saved = f.wanted
	f.mu.Unlock()
	if !f.onDisk || f.file.Path == "" {
		return nil
	}
	return f.file.Remove()
}
