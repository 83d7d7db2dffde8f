package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/podspec"
)

// noID is the user or group that chown leaves alone.
const noID = -1

// The bits that an fsGroup adds to the modes in a volume that can be written.
const (
	groupFileMode = 0o660
	groupDirMode  = 0o770 | fs.ModeSetgid
)

func fsGroup(pod *v1.Pod) int {
	if pod.Spec.SecurityContext == nil {
		return noID
	}
	return int(ptr.Deref(pod.Spec.SecurityContext.FSGroup, noID))
}

// setsOwners reports whether files get the owners that a pod asks for. Without mounts
// or root, its processes can only be the agent's own user's.
func (m *Manager) setsOwners() bool { return !m.opts.NoMounts || os.Geteuid() == 0 }

// commonUser is the user that all of a pod's containers are told to run as, or noID.
func commonUser(pod *v1.Pod) int {
	podUser, common := int64(noID), int64(noID)
	if pod.Spec.SecurityContext != nil {
		podUser = ptr.Deref(pod.Spec.SecurityContext.RunAsUser, noID)
	}
	for c := range podspec.All(pod) {
		if c.Kind == podspec.Ephemeral {
			continue
		}
		user := podUser
		if c.SecurityContext != nil {
			user = ptr.Deref(c.SecurityContext.RunAsUser, podUser)
		}
		differs := common != noID && user != common
		if user == noID || differs {
			return noID
		}
		common = user
	}
	return int(common)
}

// applyFSGroup lets the pod's fsGroup, if it has one, read and write all that
// is in dir. It follows no link out of dir.
func applyFSGroup(ctx context.Context, dir string, pod *v1.Pod) error {
	group := fsGroup(pod)
	if group == noID {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	info, err := root.Lstat(".")
	if err != nil {
		return err
	}
	policy := ptr.Deref(pod.Spec.SecurityContext.FSGroupChangePolicy, v1.FSGroupChangeAlways)
	if policy == v1.FSGroupChangeOnRootMismatch && belongsTo(info, group, groupDirMode) {
		return nil
	}
	if err := giveToGroup(ctx, root, ".", group, 0); err != nil {
		return fmt.Errorf("applying fsGroup to %s: %w", dir, err)
	}
	return nil
}

func belongsTo(info fs.FileInfo, group int, bits fs.FileMode) bool {
	_, owner := ownerOf(info)
	return owner == group && info.Mode()&bits == bits
}

// giveToGroup changes a directory after its entries, so a root that matches
// shows that the work was finished.
func giveToGroup(ctx context.Context, parent *os.Root, name string, group, depth int) error {
	info, err := parent.Lstat(name)
	if err != nil {
		return err
	}
	bits := fs.FileMode(groupFileMode)
	switch info.Mode().Type() {
	case fs.ModeSymlink:
		return parent.Lchown(name, noID, group)
	case fs.ModeDir:
		bits = groupDirMode
		if err := giveEntriesToGroup(ctx, parent, name, group, depth+1); err != nil {
			return err
		}
	}
	if belongsTo(info, group, bits) {
		return nil
	}
	if err := parent.Lchown(name, noID, group); err != nil {
		return err
	}
	return parent.Chmod(name, info.Mode()|bits)
}

func giveEntriesToGroup(ctx context.Context, parent *os.Root, name string, group, depth int) error {
	// No path that fits in PATH_MAX is deeper, and each level holds descriptors.
	const maxDepth = 2048
	if depth > maxDepth {
		return fmt.Errorf("directories are nested more than %d deep", maxDepth)
	}
	root, err := parent.OpenRoot(name)
	if err != nil {
		return err
	}
	defer root.Close()
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return eachName(ctx, dir, func(entry string) error {
		if err := giveToGroup(ctx, root, entry, group, depth); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}
