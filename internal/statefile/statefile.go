// Package statefile keeps what an agent must remember across restarts and
// crashes. Every state file follows the same three rules: it is replaced in one
// step, a damaged one is set aside, and one from a later release is left alone.
package statefile

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-logr/logr"
)

// ErrNewer is wrapped by the error for a file in a format of a later release.
var ErrNewer = errors.New("written by a later release")

// Write replaces the file, making its directory if need be. After a crash it
// has its old content or the new. Calls for one path must not overlap.
func Write(path string, data []byte) error {
	dir := filepath.Dir(path)
	if err := makeDir(dir); err != nil {
		return err
	}
	// A fixed name, so that crashes leave no more than one such file.
	staged := filepath.Join(dir, "."+filepath.Base(path)+".new")
	file, err := os.OpenFile(staged, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = os.Rename(staged, path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(staged))
	}
	return SyncDir(dir)
}

// FinalName returns the name of the file that an unfinished [Write] was to replace. It
// returns any other name as it is.
func FinalName(name string) string {
	if staged, ok := strings.CutSuffix(name, ".new"); ok {
		return strings.TrimPrefix(staged, ".")
	}
	return name
}

// makeDir makes a directory and its parents, so that they outlast a power cut.
func makeDir(dir string) error {
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return err
	}
	if err := makeDir(parent); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return SyncDir(parent)
}

// Read hands the file's content to decode, and reports whether that succeeded.
// A missing file is no error. Nor is one that decode rejects: it is renamed to
// path.damaged, with a warning, unless decode's error wraps [ErrNewer].
func Read(log logr.Logger, path string, decode func(data []byte) error) (found bool, err error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	switch err := decode(data); {
	case err == nil:
		return true, nil
	case errors.Is(err, ErrNewer):
		return false, fmt.Errorf("%s: %w", path, err)
	default:
		aside := path + ".damaged"
		log.Error(err, "Setting a damaged state file aside, and rebuilding it", "file", path, "movedTo", aside)
		if err := os.Rename(path, aside); !errors.Is(err, fs.ErrNotExist) {
			return false, err
		}
		return false, nil
	}
}

// Check returns the error that [Read] would, and changes nothing.
func Check(path string, decode func(data []byte) error) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := decode(data); errors.Is(err, ErrNewer) {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// File is a state file in nodekit's own format: {"version": N, "state": T}.
type File[T any] struct {
	Path string
	// Version numbers the format of T, from 1.
	Version int
}

type envelope[T any] struct {
	Version int `json:"version"`
	State   T   `json:"state"`
}

// Save replaces the file, as [Write] does.
func (f File[T]) Save(state T) error {
	data, err := json.Marshal(envelope[T]{f.Version, state})
	if err != nil {
		return err
	}
	return Write(f.Path, append(data, '\n'))
}

// Load returns what was saved, or the zero T if the file is missing or damaged. See [Read].
func (f File[T]) Load(log logr.Logger) (T, error) {
	var state T
	found, err := Read(log, f.Path, func(data []byte) error { return f.decode(data, &state) })
	if !found {
		return *new(T), err
	}
	return state, nil
}

// Peek is Load for a process that must change nothing. It returns the zero T for any
// file that it can't read, and leaves that file where it is.
func (f File[T]) Peek() T {
	var state T
	if data, err := os.ReadFile(f.Path); err != nil || f.decode(data, &state) != nil {
		return *new(T)
	}
	return state
}

// Check returns the error that [File.Load] would, and changes nothing.
func (f File[T]) Check() error {
	return Check(f.Path, func(data []byte) error { return f.decode(data, new(T)) })
}

func (f File[T]) decode(data []byte, state *T) error {
	var saved envelope[json.RawMessage]
	switch err := json.Unmarshal(data, &saved); {
	case err != nil:
		return err
	case saved.Version > f.Version:
		return fmt.Errorf("format version %d was %w; this one reads version %d", saved.Version, ErrNewer, f.Version)
	case saved.Version != f.Version:
		return fmt.Errorf("unknown format version %d", saved.Version)
	}
	return json.Unmarshal(saved.State, state)
}
