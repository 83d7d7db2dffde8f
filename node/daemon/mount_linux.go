package daemon

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

func shareMounts(rootDir string) error {
	dir, err := filepath.EvalSymlinks(rootDir)
	if err != nil {
		return err
	}
	holder, err := mountHolding(dir)
	if err != nil || strings.Contains(holder.Optional, "shared:") {
		return err
	}
	if holder.Mountpoint != dir {
		// Recursive, so that the volumes of running pods stay in sight.
		err = unix.Mount(dir, dir, "", unix.MS_BIND|unix.MS_REC, "")
	}
	if err == nil {
		err = unix.Mount("", dir, "", unix.MS_SHARED|unix.MS_REC, "")
	}
	if err != nil {
		return fmt.Errorf("making %s a shared mount: %w", dir, err)
	}
	return nil
}

// mountHolding returns the mount on which dir lies: of those above it, the last made.
func mountHolding(dir string) (*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !strings.HasPrefix(dir+"/", strings.TrimSuffix(m.Mountpoint, "/")+"/"), false
	})
	if err != nil {
		return nil, err
	}
	if len(mounts) == 0 {
		return nil, fmt.Errorf("no mount holds %s", dir)
	}
	return mounts[len(mounts)-1], nil
}
