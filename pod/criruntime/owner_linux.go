package criruntime

import (
	"os"

	"golang.org/x/sys/unix"
)

// ownerAttribute is an extended attribute of a pod's log directory. It holds the root
// directory of the pod's agent, because several agents may share /var/log/pods.
const ownerAttribute = "user.nodekit.root"

// markOwner does nothing on a filesystem that has no such attributes.
func markOwner(logDir, rootDir string) {
	_ = unix.Setxattr(logDir, ownerAttribute, []byte(rootDir), 0)
}

// hasOtherOwner reports whether a log directory is that of an agent on another root
// directory, which still exists.
func hasOtherOwner(logDir, rootDir string) bool {
	owner := make([]byte, unix.PathMax)
	size, err := unix.Getxattr(logDir, ownerAttribute, owner)
	if err != nil {
		return false
	}
	theirs, err := os.Stat(string(owner[:size]))
	if err != nil {
		return false
	}
	ours, err := os.Stat(rootDir)
	return err != nil || !os.SameFile(ours, theirs)
}
