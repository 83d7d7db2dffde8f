package testbed

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/nodekit/nodekit/test/testbed/internal/cgrouptree"
	"github.com/nodekit/nodekit/test/testbed/internal/isolate"
	"github.com/nodekit/nodekit/test/testbed/internal/loopdev"
)

// machine stands for a host: a network namespace, a cgroup and a directory.
type machine struct {
	isolate.Bed
	name    string
	ip      string
	podCIDR string
	shared  bool
	systemd bool // Cgroup is a slice.
}

func newMachine(t TB, systemd bool) *machine {
	t.Helper()
	mustBeInside(t)
	n := nextIndex(t, &machineCount)
	name := fmt.Sprintf("node-%d", n)
	m := &machine{
		Bed: isolate.Bed{
			Dir:    filepath.Join(bed.Dir, name),
			LogDir: filepath.Join(bed.LogDir, name),
			Cgroup: filepath.Join(bed.Cgroup, name),
		},
		name:    name,
		ip:      fmt.Sprintf("10.200.1.%d", n),
		podCIDR: fmt.Sprintf("10.201.%d.0/24", n),
		shared:  isShared(t),
		systemd: systemd,
	}
	must(t, os.MkdirAll(m.Dir, 0o755))
	must(t, m.createCgroup())
	must(t, ip(
		"netns add "+name,
		"link add "+name+" up master "+bridge+" type veth peer name eth0 netns "+name,
		"route add "+m.podCIDR+" via "+m.ip,
	))
	t.Cleanup(func() {
		if err := m.remove(); err != nil {
			t.Errorf("testbed: removing %s: %v", name, err)
		}
	})
	_, err := m.inside(ipBatch(
		"link set lo up",
		"link set eth0 up",
		"address add "+m.ip+"/16 dev eth0",
		"route add default via "+ownIP(),
	)).output()
	must(t, err)
	return m
}

func (m *machine) createCgroup() error {
	if !m.systemd {
		return cgrouptree.Create(m.Cgroup)
	}
	if !InGuest() {
		return errors.New("only a guest has a systemd that tests may use; see MainInGuest")
	}
	// A dash would make it a slice within a slice.
	m.Cgroup = "/" + strings.ReplaceAll(m.name, "-", "") + ".slice"
	return startSlice(m.Cgroup)
}

func (m *machine) removeCgroup() (err error) {
	if m.systemd {
		_, err = command("systemctl", "stop", m.Cgroup[1:]).output()
	}
	return errors.Join(err, cgrouptree.Remove(m.Cgroup))
}

func (m *machine) netns() string { return "/run/netns/" + m.name }

// inside makes a program run in the machine's network namespace. It keeps its process ID.
func (m *machine) inside(p program) program {
	p.argv = append([]string{"nsenter", "--net=" + m.netns(), "--"}, p.argv...)
	return p
}

// remove is like pulling the plug, and so works whatever state a test has left things in.
func (m *machine) remove() error {
	if err := m.cutPower(); err != nil {
		return err
	}
	return errors.Join(
		ip("route del "+m.podCIDR, "link del "+m.name, "netns del "+m.name),
		m.removeCgroup(),
		os.RemoveAll(m.Dir),
	)
}

// cutPower ends the machine's processes, loop devices and mounts.
func (m *machine) cutPower() error {
	if err := m.killProcesses(); err != nil {
		return err
	}
	// This comes first, for a backing file that is a mount loses its name with the mount.
	if err := loopdev.DetachBelow(m.Dir); err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(m.Dir))
	if err != nil {
		return err
	}
	for _, mount := range slices.Backward(mounts) {
		// EINVAL and ENOENT: it went with a peer or a parent.
		err := syscall.Unmount(mount.Mountpoint, syscall.MNT_DETACH)
		if err != nil && !errors.Is(err, syscall.EINVAL) && !errors.Is(err, syscall.ENOENT) {
			return fmt.Errorf("unmounting %s: %w", mount.Mountpoint, err)
		}
	}
	// A mount may be a host's directory, whose files must outlive the node.
	if left, err := mountinfo.GetMounts(mountinfo.PrefixFilter(m.Dir)); err != nil || len(left) > 0 {
		return errors.Join(err, fmt.Errorf("%d mounts are left in %s", len(left), m.Dir))
	}
	return nil
}

func (m *machine) killProcesses() error {
	for deadline := time.Now().Add(Patience); ; time.Sleep(10 * time.Millisecond) {
		pids, err := m.processes()
		if err != nil || len(pids) == 0 {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("processes %v survive SIGKILL", pids)
		}
		for _, pid := range pids {
			_ = syscall.Kill(pid, syscall.SIGKILL) // The next round sees whether it worked.
		}
	}
}

// processes finds containers by their cgroup, and daemons and shims by their network namespace.
func (m *machine) processes() ([]int, error) {
	pids, err := cgrouptree.Processes(m.Cgroup)
	if err != nil {
		return nil, err
	}
	netns, err := os.Stat(m.netns())
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if its, err := os.Stat("/proc/" + entry.Name() + "/ns/net"); err == nil && os.SameFile(its, netns) {
			pids = append(pids, pid)
		}
	}
	return pids, nil
}
