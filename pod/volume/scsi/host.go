package scsi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/mount-utils"
	"k8s.io/utils/exec"

	"github.com/nodekit/nodekit/internal/background"
)

const (
	// commandTimeout is what open-iscsi gives a login by default.
	commandTimeout = 2 * time.Minute
	// commandGrace is how long a program may go on once it is no longer wanted. An iscsiadm that
	// is killed while it writes leaves its database locked, for all of the host.
	commandGrace = 5 * time.Second
	// deviceWait is how long the kernel, udev or multipathd may take to make a device.
	deviceWait = 10 * time.Second
)

// A device is the kernel's name for a block device, such as "sdb" or "dm-0".
type device string

// host is the machine's devices and programs.
type host struct {
	// root holds dev, proc and sys.
	root    string
	exec    exec.Interface
	mounter func() mount.Interface
	lookUp  func(ctx context.Context, name string) (addresses []string, _ error)
	// mounting is held, by a disk's WWID, from the check that it is unused until it is mounted.
	mounting background.NameLocks
}

func newHost() *host {
	// Making a mounter tries out the host's programs, which a node without disks is spared.
	mounter := sync.OnceValue(func() mount.Interface { return mount.New("") })
	return &host{root: "/", exec: exec.New(), mounter: mounter, lookUp: net.DefaultResolver.LookupHost}
}

func (h *host) path(elements ...string) string {
	return filepath.Join(h.root, filepath.Join(elements...))
}

func (h *host) node(d device) string { return h.path("dev", string(d)) }

func (h *host) exists(elements ...string) bool {
	_, err := os.Stat(h.path(elements...))
	return err == nil
}

// read returns an attribute, or "" if there is none. Devices come and go at any time.
func (h *host) read(elements ...string) string {
	content, _ := os.ReadFile(h.path(elements...))
	return strings.TrimSpace(string(content))
}

func (h *host) write(content string, elements ...string) error {
	file, err := os.OpenFile(h.path(elements...), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	return errors.Join(err, file.Close())
}

// names returns the last element of each path that matches a pattern.
func (h *host) names(pattern ...string) []string {
	paths, _ := filepath.Glob(h.path(pattern...)) // The patterns are well formed.
	for i, path := range paths {
		paths[i] = filepath.Base(path)
	}
	return paths
}

func (h *host) devices(pattern ...string) (devices []device) {
	for _, name := range h.names(pattern...) {
		devices = append(devices, device(name))
	}
	return devices
}

// run returns a program's output, which is also in its error.
func (h *host) run(ctx context.Context, name string, args ...string) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	running, kill := context.WithTimeout(context.WithoutCancel(ctx), commandTimeout)
	defer kill()
	defer context.AfterFunc(ctx, func() {
		_ = background.Sleep(running, commandGrace) // It fails if the program has ended.
		kill()
	})()
	output, err := h.exec.CommandContext(running, name, args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", name, err, strings.TrimSpace(string(output)))
	}
	return string(output), nil
}

// await returns once a condition holds, or deviceWait has passed. It fails only if ctx ends.
func await(ctx context.Context, holds func() bool) error {
	for deadline := time.Now().Add(deviceWait); !holds() && time.Now().Before(deadline); {
		if err := background.Sleep(ctx, 100*time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}

// working leaves out the paths that are down, or have no node yet.
func (h *host) working(paths []device) []device {
	return slices.DeleteFunc(paths, func(path device) bool {
		return !h.exists("dev", string(path)) || h.read("sys/block", string(path), "device/state") != "running"
	})
}

// mapOf returns the multipath map that has one of the paths, or "".
func (h *host) mapOf(paths ...device) device {
	for _, path := range paths {
		for _, holder := range h.devices("sys/block", string(path), "holders/*") {
			if strings.HasPrefix(h.read("sys/block", string(holder), "dm/uuid"), "mpath-") {
				return holder
			}
		}
	}
	return ""
}

// top returns a path's multipath map or, if it has none, the path.
func (h *host) top(path device) device { return cmp.Or(h.mapOf(path), path) }

// pathsOf undoes [host.top].
func (h *host) pathsOf(top device) []device {
	if paths := h.devices("sys/block", string(top), "slaves/*"); len(paths) > 0 {
		return paths
	}
	return []device{top}
}

// wwid returns what a disk says is its identity, or "".
func (h *host) wwid(d device) string {
	for _, path := range h.pathsOf(d) {
		if wwid := h.read("sys/block", string(path), "device/wwid"); wwid != "" {
			return wwid
		}
	}
	return ""
}

// sameDisk returns those of the candidates that are known to be the same disk as d.
func (h *host) sameDisk(d device, candidates []device) []device {
	wwid := h.wwid(d)
	return slices.DeleteFunc(candidates, func(other device) bool { return wwid == "" || h.wwid(other) != wwid })
}

// choose returns the multipath map of a disk's paths or, if none is made, the first of them.
func (h *host) choose(ctx context.Context, paths []device) (device, error) {
	if len(paths) > 1 && h.exists("sys/module/dm_multipath") {
		if err := await(ctx, func() bool { return h.hasUsableMap(paths) }); err != nil {
			return "", err
		}
	}
	return cmp.Or(h.mapOf(paths...), paths[0]), nil
}

// hasUsableMap allows for the device mapper, which lists a map's paths before it has loaded it.
func (h *host) hasUsableMap(paths []device) bool {
	found := string(h.mapOf(paths...))
	if found == "" {
		return false
	}
	return h.read("sys/block", found, "dm/suspended") == "0" && h.read("sys/block", found, "size") != "0"
}

// inUse reports whether a device is mounted in any namespace, is part of another device, or is
// held for a pod.
func (h *host) inUse(d device) bool {
	// On a block device, O_EXCL fails if the kernel or a program has claimed it.
	file, err := os.OpenFile(h.node(d), os.O_RDONLY|os.O_EXCL|syscall.O_NONBLOCK, 0)
	if err == nil {
		file.Close()
	}
	if errors.Is(err, syscall.EBUSY) {
		return true
	}
	return slices.ContainsFunc(h.names("sys/block/loop*"), func(loop string) bool {
		return isSameFile(h.read("sys/block", loop, "loop/backing_file"), h.node(d))
	})
}

// remove takes a disk from the kernel, with its multipath map and all paths of that.
func (h *host) remove(ctx context.Context, paths []device) error {
	if found := h.mapOf(paths...); found != "" {
		paths = slices.Concat(paths, h.pathsOf(found))
		// This fails for a map that is open, and removes the maps of its partitions.
		if _, err := h.run(ctx, "multipath", "-f", h.node(found)); err != nil {
			return fmt.Errorf("failed to flush multipath device %s: %w", h.node(found), err)
		}
	}
	if i := slices.IndexFunc(paths, h.inUse); i >= 0 {
		return fmt.Errorf("%s is still in use", h.node(paths[i]))
	}
	for _, path := range slices.Compact(slices.Sorted(slices.Values(paths))) {
		if err := h.flush(path); err != nil {
			// A path that is down would otherwise stay for good.
			logr.FromContextOrDiscard(ctx).Error(err, "Deleting a device that could not be flushed", "device", path)
		}
		if err := h.write("1", "sys/block", string(path), "device/delete"); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// flush writes out the kernel's cache of a device, and the disk's own.
func (h *host) flush(d device) error {
	// Opening it for writing would have udev and multipathd take it for new.
	file, err := os.Open(h.node(d))
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}
