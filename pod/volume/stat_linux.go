package volume

import (
	"errors"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// touchedSinceBoot may err towards false after the clock was set forward.
func touchedSinceBoot(file string) bool {
	var now, uptime unix.Timespec
	info, err := os.Stat(file)
	err = errors.Join(err, unix.ClockGettime(unix.CLOCK_REALTIME, &now), unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime))
	return err == nil && info.ModTime().UnixNano() >= now.Nano()-uptime.Nano()
}

func ownerOf(info fs.FileInfo) (user, group int) {
	stat := info.Sys().(*syscall.Stat_t)
	return int(stat.Uid), int(stat.Gid)
}
