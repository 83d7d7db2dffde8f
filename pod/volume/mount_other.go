//go:build !linux

package volume

import (
	"context"
	"errors"
	"io/fs"
	"os"
)

// Other systems run only with Options.NoMounts, so nothing is ever mounted.

func mountMemory(string, memoryFS) error             { return errors.ErrUnsupported }
func bindSubPath(string, string, string, bool) error { return errors.ErrUnsupported }
func applyMountOptions(string, []string) error       { return errors.ErrUnsupported }
func hasReadOnlyOption([]string) bool                { return false }
func unmountMemory(string) error                     { return nil }

func removeTree(_ context.Context, path string) error { return os.RemoveAll(path) }

// touchedSinceBoot errs towards false, as it may.
func touchedSinceBoot(string) bool { return false }

func ownerOf(fs.FileInfo) (user, group int) { return noID, noID }
