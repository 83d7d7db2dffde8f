// Package fsgroup gives a volume's files to a pod's fsGroup.
package fsgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/dirlist"
)

// None is the ID that chown leaves alone.
const None = -1

// The bits that an fsGroup adds to the modes in a volume that can be written.
const (
	fileMode = 0o660
	DirMode  = 0o770 | fs.ModeSetgid
)

// Of returns the pod's fsGroup, or [None].
func Of(pod *v1.Pod) int {
	if pod.Spec.SecurityContext == nil {
		return None
	}
	return int(ptr.Deref(pod.Spec.SecurityContext.FSGroup, None))
}

// Apply lets the pod's fsGroup, if it has one, read and write all that
// is in dir. It follows no link out of dir.
func Apply(ctx context.Context, dir string, pod *v1.Pod) error {
	group := Of(pod)
	if group == None {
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
	if policy == v1.FSGroupChangeOnRootMismatch && belongsTo(info, group, DirMode) {
		return nil
	}
	if err := giveToGroup(ctx, root, ".", group, 0); err != nil {
		return fmt.Errorf("applying fsGroup to %s: %w", dir, err)
	}
	return nil
}

func belongsTo(info fs.FileInfo, group int, bits fs.FileMode) bool {
	return groupOf(info) == group && info.Mode()&bits == bits
}

// giveToGroup changes a directory after its entries, so a root that matches
// shows that the work was finished.
func giveToGroup(ctx context.Context, parent *os.Root, name string, group, depth int) error {
	info, err := parent.Lstat(name)
	if err != nil {
		return err
	}
	bits := fs.FileMode(fileMode)
	switch info.Mode().Type() {
	case fs.ModeSymlink:
		return parent.Lchown(name, None, group)
	case fs.ModeDir:
		bits = DirMode
		if err := giveEntriesToGroup(ctx, parent, name, group, depth+1); err != nil {
			return err
		}
	}
	if belongsTo(info, group, bits) {
		return nil
	}
	if err := parent.Lchown(name, None, group); err != nil {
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
	return dirlist.EachName(ctx, dir, func(entry string) error {
		if err := giveToGroup(ctx, root, entry, group, depth); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}
