package scsi

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"k8s.io/mount-utils"
	"k8s.io/utils/exec"
)

// mount mounts a disk on its directory, unless that has been done. The caller holds the
// directory's lock.
func (m *Manager) mount(ctx context.Context, d *disk, r *request) error {
	mounted, _, err := findMount(d.dir)
	switch {
	case err != nil:
		return err
	case mounted == nil:
		chosen, err := m.connect(ctx, d, r)
		if err != nil {
			return err
		}
		return m.host.formatAndMount(ctx, chosen, d.dir, r)
	case !r.readOnly && hasOption(mounted.Options, "ro"):
		// Earlier pods only read. Their own mounts stay read-only.
		return m.host.mounter().Mount("", d.dir, "", []string{"remount", "rw"})
	default:
		return nil
	}
}

// findMount returns the topmost mount on a directory, or nil, and all of the kernel's mounts.
func findMount(dir string) (*mountinfo.Info, []*mountinfo.Info, error) {
	// The table has no links, and the root directory may be one.
	parent, err := filepath.EvalSymlinks(filepath.Dir(dir))
	if os.IsNotExist(err) {
		return nil, nil, nil
	}
	if err != nil {
		return nil, nil, err
	}
	table, err := mountinfo.GetMounts(nil)
	for _, entry := range slices.Backward(table) {
		if entry.Mountpoint == filepath.Join(parent, filepath.Base(dir)) {
			return entry, table, nil
		}
	}
	return nil, table, err
}

// formatAndMount is not interrupted, since half a file system is neither blank nor usable.
func (h *host) formatAndMount(ctx context.Context, chosen device, dir string, r *request) error {
	if h.ignoresDevice(ctx, r.fsType) {
		return invalid("fsType", r.fsType, "a file system for a disk")
	}
	unlock, err := h.mounting.LockContext(ctx, h.wwid(chosen))
	if err != nil {
		return err
	}
	defer unlock()
	if err := h.checkUnused(chosen, r.peers()); err != nil {
		return err
	}
	options := slices.Clone(r.mountOptions)
	if r.readOnly {
		options = append(options, "ro")
	}
	node := h.node(chosen)
	// While multipathd has a device open, the kernel keeps what it has read of it. Another node
	// may have written to the disk since it was last seen blank.
	if _, err := h.run(ctx, "blockdev", "--flushbufs", node); err != nil {
		return err
	}
	return mount.NewSafeFormatAndMount(h.mounter(), formatGuard{h.exec, node}).FormatAndMount(node, dir, r.fsType, options)
}

// ignoresDevice reports whether mounting a type would give a pod something of the host's, as
// "proc" would its processes.
func (h *host) ignoresDevice(ctx context.Context, fsType string) bool {
	if !slices.Contains(strings.Fields(h.read("proc/filesystems")), fsType) {
		// The mount would load it too. If there is no such module, the mount says so.
		_, _ = h.run(ctx, "modprobe", "fs-"+fsType)
	}
	return slices.Contains(strings.Split(h.read("proc/filesystems"), "\n"), "nodev\t"+fsType)
}

// checkUnused keeps a disk from being mounted twice. Through two devices, the kernel would
// take it for two file systems, and each would overwrite the other.
func (h *host) checkUnused(chosen device, peers []device) error {
	for _, same := range append(h.sameDisk(chosen, peers), chosen) {
		if top := h.top(same); h.inUse(top) {
			return fmt.Errorf("the node is using the disk already, as %s", h.node(top))
		}
	}
	return nil
}

// formatGuard lets mkfs run only on a device that is blank. Package mount goes by blkid alone,
// which also finds nothing on a device that it can't read, or whose format it does not know.
type formatGuard struct {
	exec.Interface
	node string
}

func (g formatGuard) Command(name string, args ...string) exec.Cmd {
	if strings.HasPrefix(name, "mkfs") {
		if err := checkBlank(g.node); err != nil {
			return refusedCommand{err: err}
		}
	}
	return g.Interface.Command(name, args...)
}

// refusedCommand has only the method that package mount calls.
type refusedCommand struct {
	exec.Cmd
	err error
}

func (c refusedCommand) CombinedOutput() ([]byte, error) { return nil, c.err }

// checkBlank reads both ends of a device, where formats keep their labels.
func checkBlank(node string) error {
	file, err := os.Open(node)
	if err != nil {
		return err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if size == 0 {
		return fmt.Errorf("%s has no size", node)
	}
	end := make([]byte, min(size, 1<<20))
	for _, offset := range []int64{0, size - int64(len(end))} {
		if _, err := file.ReadAt(end, offset); err != nil {
			return err
		}
		if slices.Max(end) != 0 {
			return fmt.Errorf("%s has no known file system, but is not blank: format it, or zero its first and last MiB", node)
		}
	}
	return nil
}
