package host

import (
	"errors"
	"fmt"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/internal/exactmode"
)

const cgroupMount = "/sys/fs/cgroup"

// cgroupFS is the host's cgroupTree. On cgroup v1 it moves a process in every hierarchy.
type cgroupFS struct{}

func (cgroupFS) open(cgroup string) (cgroups.Manager, error) {
	// The library would panic instead.
	if err := unix.Statfs(cgroupMount, new(unix.Statfs_t)); err != nil {
		return nil, fmt.Errorf("%s: %w", cgroupMount, err)
	}
	return manager.New(&cgroups.Cgroup{Path: cgroup, Resources: &cgroups.Resources{SkipDevices: true}})
}

// rootProcesses goes by the devices hierarchy on cgroup v1, as the kubelet does.
func (c cgroupFS) rootProcesses() ([]int, error) {
	root, err := c.open("/")
	if err != nil {
		return nil, err
	}
	dir := root.Path("devices")
	if dir == "" {
		return nil, errors.New("the devices cgroup is not mounted")
	}
	return cgroups.GetPids(dir)
}

func (cgroupFS) holds(cgroup string, pid int) (bool, error) {
	byController, err := cgroups.ParseCgroupFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return false, err
	}
	if memory, isV1 := byController["memory"]; isV1 {
		return memory == cgroup && byController["cpu"] == cgroup, nil
	}
	return byController[""] == cgroup, nil
}

// create makes the directories itself, since the library's would depend on the umask.
func (c cgroupFS) create(cgroup string) error {
	target, err := c.open(cgroup)
	if err != nil {
		return err
	}
	for _, dir := range target.GetPaths() {
		if err := exactmode.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	return nil
}

func (c cgroupFS) move(cgroup string, pid int) error {
	target, err := c.open(cgroup)
	if err != nil {
		return err
	}
	if err := target.Apply(pid); err != nil {
		return fmt.Errorf("cgroup %s: %w", cgroup, err)
	}
	return nil
}
