package lifecycle

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/statefile"
)

// keptJobs is how many removed jobs are remembered, at the least.
const keptJobs = 2000

// finishedJobs remembers how the jobs ended that have left the node. When etcd is
// restored from a backup they come back, as they were before they ran.
//
// Its file has a line for each job, oldest first. It is appended to without a sync,
// because a line that a crash loses matters only after a second disaster.
type finishedJobs struct {
	// path is empty if nothing is kept on disk.
	path string

	mu sync.Mutex
	// lines has each job's line, and order their UIDs.
	lines map[types.UID][]byte
	order []types.UID
}

// finishedJob is one line of the file.
type finishedJob struct {
	Version int        `json:"version"`
	UID     types.UID  `json:"uid"`
	State   checkpoint `json:"state"`
}

// load skips a line that is damaged.
func (f *finishedJobs) load() error {
	content, err := os.ReadFile(f.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for line := range bytes.SplitSeq(content, []byte("\n")) {
		var job finishedJob
		if json.Unmarshal(line, &job) == nil && job.UID != "" {
			f.remember(job.UID, line)
		}
	}
	return nil
}

func (f *finishedJobs) remember(uid types.UID, line []byte) {
	if f.lines[uid] == nil {
		f.order = append(f.order, uid)
	}
	if f.lines == nil {
		f.lines = map[types.UID][]byte{}
	}
	f.lines[uid] = line
}

// get returns what is left of a job's checkpoint, or nil.
func (f *finishedJobs) get(uid types.UID) *checkpoint {
	f.mu.Lock()
	defer f.mu.Unlock()
	var job finishedJob
	if line := f.lines[uid]; line == nil || json.Unmarshal(line, &job) != nil {
		return nil
	}
	return &job.State
}

// add keeps as much of a pod's last checkpoint as stops it from running again.
func (f *finishedJobs) add(uid types.UID, last checkpoint) error {
	kept := checkpoint{Termination: last.Termination, Starts: maps.Clone(last.Starts)}
	for name, exit := range last.Exits {
		exit.Message = "" // It is the user's, and goes with the pod.
		put(&kept.Exits, name, exit)
		if kept.Starts[name].Instance == exit.Instance {
			delete(kept.Starts, name)
		}
	}
	if len(kept.Starts)+len(kept.Exits) == 0 {
		return nil
	}
	line, err := json.Marshal(finishedJob{checkpointVersion, uid, kept})
	if err != nil {
		return err
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	f.remember(uid, line)
	if len(f.order) >= keptJobs*3/2 {
		return f.dropOldest()
	}
	return f.append(line)
}

// append begins with the newline, which also ends a line that a crash has cut short.
func (f *finishedJobs) append(line []byte) error {
	if f.path == "" {
		return nil
	}
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(append([]byte("\n"), line...))
	return errors.Join(err, file.Close())
}

func (f *finishedJobs) dropOldest() error {
	surplus := len(f.order) - keptJobs
	for _, uid := range f.order[:surplus] {
		delete(f.lines, uid)
	}
	f.order = slices.Delete(f.order, 0, surplus)
	if f.path == "" {
		return nil
	}
	var content []byte
	for _, uid := range f.order {
		content = append(append(content, '\n'), f.lines[uid]...)
	}
	return statefile.Write(f.path, content)
}
