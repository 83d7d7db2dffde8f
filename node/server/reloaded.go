package server

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/go-logr/logr"
)

// reloaded is a value parsed from small files. They are read at each use, which
// costs little beside the cryptography that follows, and misses no way of
// replacing them.
type reloaded[T any] struct {
	paths []string
	parse func(files [][]byte) (*T, error)

	mu      sync.Mutex
	files   [][]byte // what value was parsed from
	value   *T
	failing bool
}

func newReloaded[T any](parse func(files [][]byte) (*T, error), paths ...string) (*reloaded[T], error) {
	r := &reloaded[T]{paths: paths, parse: parse}
	return r, r.load()
}

// get returns the value of the files or, if they are bad, the last good one.
func (r *reloaded[T]) get(ctx context.Context) *T {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.load()
	if err != nil && !r.failing {
		logr.FromContextOrDiscard(ctx).Error(err, "Failed to reload certificates; keeping the old ones")
	}
	r.failing = err != nil
	return r.value
}

func (r *reloaded[T]) load() error {
	files := make([][]byte, len(r.paths))
	for i, path := range r.paths {
		var err error
		if files[i], err = os.ReadFile(path); err != nil {
			return err
		}
	}
	if slices.EqualFunc(files, r.files, bytes.Equal) {
		return nil
	}
	value, err := r.parse(files)
	if err != nil {
		return fmt.Errorf("%s: %w", strings.Join(r.paths, ", "), err)
	}
	r.files, r.value = files, value
	return nil
}
