// Package poddir names the directory in which the kubelet keeps a pod's files.
package poddir

import (
	"fmt"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// DefaultRoot is the kubelet's root directory.
	DefaultRoot = "/var/lib/kubelet"
	// Mode is the mode of a pod's directory, which keeps the host's users away
	// from the world-writable volumes within.
	Mode = 0o750
)

// Parent is the directory that holds all pods' directories.
func Parent(root string) string { return filepath.Join(root, "pods") }

// Path is the directory of one pod.
func Path(root string, uid types.UID) (string, error) {
	if err := CheckName(string(uid)); err != nil {
		return "", fmt.Errorf("metadata.uid: %w", err)
	}
	return filepath.Join(Parent(root), string(uid)), nil
}

// LogsName is the name of a pod's directory among all pods' logs. A pod's own name
// may have 253 bytes, which leaves no room for the rest, and is then cut short.
func LogsName(namespace, name string, uid types.UID) string {
	const maxFileName = 255
	return namespace + "_" + name[:min(len(name), max(maxFileName-len(namespace)-len(uid)-2, 0))] + "_" + string(uid)
}

// CheckName returns an error unless name can only be one entry of a directory.
func CheckName(name string) error {
	if name == "." || !filepath.IsLocal(name) || strings.ContainsAny(name, "/\\\x00") {
		return fmt.Errorf("%q can't be the name of a directory", name)
	}
	return nil
}
