package sim

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// checkHeldDisks follows each change of the Node. What is staged or published must be safe from being detached.
func (d *driver) checkHeldDisks() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, claim := range claims {
		handle := handleOf(claim)
		k := d.disk(handle)
		if k.excused && k.device != "" && isInUse(d.w.node(), handle) {
			k.excused = false
		}
		if err := d.checkLocked(handle); err != nil && k.isHeld() {
			d.w.violate("%s is staged or published, but %v", handle, err)
		}
	}
}

// checkMounts is for a container that starts.
func (w *world) checkMounts(pod string, c *runtimeapi.ContainerConfig) {
	for _, mount := range c.Mounts {
		volume, isCSI := strings.CutPrefix(mount.ContainerPath, "/csi/")
		if isCSI && readMarker(mount.HostPath) != handleIn(pod, volume) {
			w.violate("%s starts without its volume at %s", pod, mount.HostPath)
		}
	}
}

// checkDiscreet is for all that the agent logs, or sends to the API server.
func (w *world) checkDiscreet(text string) {
	if strings.Contains(text, confidential) {
		w.violate("a secret has leaked: %q", text)
	}
}

// waitsItsTurn reports whether a pod wants the exclusive claim, and another has it.
func (d *driver) waitsItsTurn(pod string) bool {
	handle := handleOf(exclusiveClaim)
	d.mu.Lock()
	defer d.mu.Unlock()
	holders := d.disk(handle).pods()
	return len(holders) > 0 && holders[0] != pod && slices.Contains(d.w.wantedVolumes()[handle], pod)
}

// pods returns those for which the disk is published.
func (k *disk) pods() (pods []string) {
	for _, target := range slices.Sorted(maps.Keys(k.targets)) {
		if k.targets[target] {
			pods = append(pods, podAt(target))
		}
	}
	return pods
}

// checkVolumes returns each way in which the disks, their files or the API differ from what pods want.
func (d *driver) checkVolumes() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	wanted := d.w.wantedVolumes()
	for handle := range wanted {
		d.disk(handle)
	}
	errs := []error{d.w.checkCSINode(), d.w.checkPluginDir(wanted)}
	for handle, k := range d.disks {
		if err := d.checkDisk(handle, k, wanted[handle]); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", handle, err))
		}
	}
	return errors.Join(errs...)
}

func (d *driver) checkDisk(handle string, k *disk, wanting []string) error {
	having := k.pods()
	slices.Sort(having)
	if handle == handleOf(exclusiveClaim) && len(having) == 1 && slices.Contains(wanting, having[0]) {
		wanting = having
	}
	if !slices.Equal(having, wanting) {
		return fmt.Errorf("it is published for %q, want %q", having, wanting)
	}
	if isInline(handle) {
		return nil
	}
	isWanted := len(wanting) > 0
	if staged := k.stagedAt != ""; staged != (isWanted && d.stages) {
		return fmt.Errorf("staged: %t", staged)
	}
	inUse, attached := isInUse(d.w.node(), handle), k.device != ""
	if want := isWanted && d.attaches; inUse != want || attached != want {
		return fmt.Errorf("in use: %t; attached: %t", inUse, attached)
	}

	name := strings.TrimPrefix(handle, handleOf(""))
	size := d.w.api.get(key{"persistentvolumes", name}).(*v1.PersistentVolume).Spec.Capacity.Storage().Value()
	if claimed := d.w.claim(name).Status.Capacity.Storage().Value(); isWanted && (claimed != size || k.size < size) {
		return fmt.Errorf("it has %d bytes and its claim says %d, want %d", k.size, claimed, size)
	}
	return nil
}

func (w *world) checkCSINode() error {
	want := []storagev1.CSINodeDriver{{Name: driverName, NodeID: nodeID, Allocatable: &storagev1.VolumeNodeResources{Count: new(int32(attachLimit))}}}
	got, ok := w.api.get(key{"csinodes", nodeName}).(*storagev1.CSINode)
	if !ok || !equality.Semantic.DeepEqual(got.Spec.Drivers, want) {
		return fmt.Errorf("the CSINode is %v", got)
	}
	return nil
}

// checkPluginDir allows only the directories of wanted volumes.
func (w *world) checkPluginDir(wanted map[string][]string) error {
	left, _ := filepath.Glob(filepath.Join(w.config.RootDir, "plugins/kubernetes.io/csi/*/*"))
	for handle := range wanted {
		left = slices.DeleteFunc(left, func(path string) bool { return filepath.Base(path) == hash(handle) })
	}
	if len(left) > 0 {
		return fmt.Errorf("these are left: %q", left)
	}
	return nil
}

// damageRecord truncates a vol_data.json, if there is one whose volume can be found otherwise.
func (d *driver) damageRecord() {
	d.mu.Lock()
	defer d.mu.Unlock()
	var dirs []string
	for _, claim := range claims {
		k := d.disk(handleOf(claim))
		// Only the Node can say what a staging path's hash stands for.
		if k.stagedAt != "" && d.attaches && !k.excused {
			dirs = append(dirs, k.stagedAt)
		}
		for _, target := range slices.Sorted(maps.Keys(k.targets)) {
			if k.targets[target] {
				dirs = append(dirs, target)
			}
		}
	}
	if len(dirs) == 0 {
		return
	}
	file := filepath.Join(filepath.Dir(dirs[d.w.intN(len(dirs))]), "vol_data.json")
	d.w.noteFault("%s is truncated", file)
	if err := os.Truncate(file, 0); errors.Is(err, fs.ErrNotExist) {
		d.w.violate("a volume has no record: %v", err)
	}
	d.damagedRecords = append(d.damagedRecords, file)
}

// restoreEtcd calls restore, and excuses the disks whose entries in the Node that changes.
// It does nothing while the Node may be the last to know a damaged record's volume.
func (d *driver) restoreEtcd(restore restoreFunc) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, file := range d.damagedRecords {
		if info, err := os.Stat(file); err == nil && info.Size() == 0 && strings.Contains(file, "/plugins/") {
			return
		}
	}
	replaced, restored := restore()
	before, after := asNode(replaced[nodeKey]), asNode(restored[nodeKey])
	for _, claim := range claims {
		handle := handleOf(claim)
		if isInUse(before, handle) != isInUse(after, handle) || isAttached(before, handle) != isAttached(after, handle) {
			d.disk(handle).excused = true
		}
	}
}
