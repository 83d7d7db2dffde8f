package csi

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/statefile"
)

// The kubelet's names.
const (
	uniqueNamePrefix = "kubernetes.io/csi/"
	pluginDirName    = "kubernetes.io~csi"
	recordName       = "vol_data.json"
	stagingName      = "globalmount"
	targetName       = "mount"
)

// location is the place of a volume in a pod's directory.
type location struct {
	pod   types.UID
	name  string
	block bool
}

// layout has the kubelet's paths.
type layout struct{ root string }

func (l layout) plugin(elements ...string) string {
	return filepath.Join(l.root, "plugins/kubernetes.io/csi", filepath.Join(elements...))
}

func (l layout) devices(elements ...string) string {
	return l.plugin("volumeDevices", filepath.Join(elements...))
}

func (l layout) staging(key volumeKey) string {
	if key.isBlock() {
		return l.devices("staging", key.blockName)
	}
	return l.plugin(key.driver, hash(key.handle), stagingName)
}

// inPod is what containers are given. For a raw block volume, that is a link to the target.
func (l layout) inPod(at location) string {
	dir := filepath.Join(poddir.Parent(l.root), string(at.pod))
	if at.block {
		return filepath.Join(dir, "volumeDevices", pluginDirName, at.name)
	}
	return filepath.Join(dir, "volumes", pluginDirName, at.name, targetName)
}

// target is where the driver publishes.
func (l layout) target(at location) string {
	if at.block {
		return l.devices("publish", at.name, string(at.pod))
	}
	return l.inPod(at)
}

// heldDevice is where a raw block volume is kept open for a pod.
func (l layout) heldDevice(at location) string { return l.devices(at.name, "dev", string(at.pod)) }

// record is the file that says which volume is at a location. All pods share a block volume's.
func (l layout) record(at location) string {
	if at.block {
		return l.devices(at.name, "data", recordName)
	}
	return beside(l.target(at), recordName)
}

func beside(path, name string) string { return filepath.Join(filepath.Dir(path), name) }

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}

// record is a vol_data.json. That of a staging path has only the volume and its context.
type record struct {
	Attachment string `json:"attachmentID,omitempty"`
	Driver     string `json:"driverName"`
	Node       string `json:"nodeName,omitempty"`
	Label      string `json:"seLinuxMountContext,omitempty"`
	Name       string `json:"specVolID,omitempty"`
	Handle     string `json:"volumeHandle"`
	Mode       string `json:"volumeLifecycleMode,omitempty"`
}

func (r record) volumeID() volumeID { return volumeID{r.Driver, r.Handle} }

func readRecord(path string) (r record, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(data, &r); err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	if r.Handle == "" || checkDriverName(r.Driver) != nil {
		return r, fmt.Errorf("%s names no driver or no volume", path)
	}
	return r, nil
}

// write makes the file's directory too. If the file is right it writes nothing, and so
// needs no room on the disk.
func (r record) write(path string) error {
	if old, err := readRecord(path); err == nil && old == r {
		return nil
	}
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	if err := makeDirs(filepath.Dir(path)); err != nil {
		return err
	}
	return statefile.Write(path, append(data, '\n'))
}

func removeRecord(path string) error { return statefile.File[record]{Path: path}.Remove() }

func makeDirs(path string) error { return exactmode.MkdirAll(path, poddir.Mode) }

// removeEach removes files and empty directories, in order. It never enters a directory:
// one that is not empty stays. A mount point is an error.
func removeEach(paths ...string) error {
	for _, path := range paths {
		err := os.Remove(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTEMPTY) {
			return err
		}
	}
	return nil
}
