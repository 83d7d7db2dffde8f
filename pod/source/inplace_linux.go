package source

import (
	"io/fs"
	"syscall"
	"time"
)

// changeTime returns the inode's, which a copy or a move of an older file can't bring along.
func changeTime(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}
