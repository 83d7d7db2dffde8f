//go:build !linux

package source

import (
	"io/fs"
	"time"
)

// changeTime is unknown here, so every file may have changed just now.
func changeTime(fs.FileInfo) time.Time { return time.Now() }
