package cgroup

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/systemd"
	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// host has the facts about the machine that values depend on.
type host struct {
	v2, systemd bool
	// hugePageSizes are spelt as in cgroup files: "2MB".
	hugePageSizes []string
	// pids is how many processes and threads there can be.
	pids int64
	// pageSize and swap, the size of the swap space, are in bytes.
	pageSize, swap int64
}

func inspectHost() (host, error) {
	// The library would panic instead.
	if err := unix.Statfs(mountPoint, new(unix.Statfs_t)); err != nil {
		return host{}, fmt.Errorf("%s: %w", mountPoint, err)
	}
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return host{}, fmt.Errorf("sysinfo: %w", err)
	}
	h := host{
		v2: cgroups.IsCgroup2UnifiedMode(), systemd: systemd.IsRunningSystemd(), hugePageSizes: cgroups.HugePageSizes(),
		pids: math.MaxInt64, pageSize: int64(os.Getpagesize()), swap: int64(info.Totalswap) * int64(info.Unit),
	}
	for _, file := range []string{"/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"} {
		content, err := os.ReadFile(file)
		if err != nil {
			return host{}, err
		}
		limit, err := strconv.ParseInt(strings.TrimSpace(string(content)), 10, 64)
		if err != nil {
			return host{}, fmt.Errorf("%s: %w", file, err)
		}
		h.pids = min(h.pids, limit)
	}
	return h, nil
}
