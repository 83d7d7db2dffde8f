//go:build !windows

package statefile

import (
	"errors"
	"os"
)

// SyncDir makes the changes to a directory's entries durable.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
