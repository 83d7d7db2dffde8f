package contention

import (
	"path"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// podLocator finds the cgroups of pods. A walk costs as much as there are pods, so it
// first tries the names that earlier walks have shown: one for each QoS class.
type podLocator struct {
	tree    cgroupTree
	root    string
	namings map[naming]bool
}

// naming is the path of a pod's cgroup, less the UID.
type naming struct {
	prefix  string
	systemd bool
}

func namingOf(cgroup string, uid types.UID) naming {
	name, systemd := strings.CutSuffix(cgroup, ".slice")
	return naming{name[:len(name)-len(uid)], systemd}
}

func (n naming) cgroup(uid types.UID) string {
	if n.systemd {
		return n.prefix + strings.ReplaceAll(string(uid), "-", "_") + ".slice"
	}
	return n.prefix + string(uid)
}

type findPod func(uid types.UID) (cgroup string, found bool)

// begin returns a function that walks the tree at most once.
func (l *podLocator) begin() findPod {
	walk := sync.OnceValue(func() map[types.UID]string {
		pods := l.tree.pods(l.root)
		l.namings = map[naming]bool{}
		for uid, cgroup := range pods {
			l.namings[namingOf(cgroup, uid)] = true
		}
		return pods
	})
	return func(uid types.UID) (string, bool) {
		for n := range l.namings {
			cgroup := n.cgroup(uid)
			// A UID with a slash would name some other cgroup.
			if named, ok := podUID(cgroup); ok && named == uid {
				if _, exists := l.tree.id(cgroup); exists {
					return cgroup, true
				}
			}
		}
		cgroup, found := walk()[uid]
		return cgroup, found
	}
}

// pods returns the cgroup of every pod below root. It never looks inside one,
// where a container might have made cgroups with any names.
func (t cgroupTree) pods(root string) map[types.UID]string {
	found := map[types.UID]string{}
	for queue := []string{root}; len(queue) > 0; queue = queue[1:] {
		for _, name := range t.children(queue[0]) {
			cgroup := path.Join(queue[0], name)
			if uid, ok := podUID(cgroup); !ok {
				queue = append(queue, cgroup)
			} else if found[uid] == "" {
				found[uid] = cgroup
			}
		}
	}
	return found
}

// podUID knows the kubelet's names: kubepods[/class]/podUID, and with systemd
// [root-]kubepods[-class]-podUID.slice, where the UID has underscores for dashes.
func podUID(cgroup string) (types.UID, bool) {
	parent, name := path.Split(cgroup)
	if slice, ok := strings.CutSuffix(name, ".slice"); ok {
		slice = strings.ReplaceAll(slice, "-", "/")
		parent, name = path.Split(strings.ReplaceAll(slice, "_", "-"))
	}
	if class := path.Base(parent); class == "burstable" || class == "besteffort" {
		parent = path.Dir(path.Clean(parent))
	}
	uid, ok := strings.CutPrefix(name, "pod")
	return types.UID(uid), ok && uid != "" && path.Base(parent) == "kubepods"
}
