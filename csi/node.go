package csi

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

const nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"

// AmendNode sets the Node's volumesInUse, and its drivers' node IDs and topology labels.
// The Node must have the result of earlier calls, as the API server last had it.
func (m *Manager) AmendNode(node *v1.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	node.Status.VolumesInUse = m.volumesInUse(node)

	ids := map[string]string{}
	_ = json.Unmarshal([]byte(node.Annotations[nodeIDAnnotation]), &ids) // Anything else is replaced.
	ids = withoutDeparted(ids, m.hasDeparted)
	for name, d := range m.drivers {
		if d.info == nil {
			continue
		}
		ids[name] = d.info.id
		// Labels outlast their driver, because pods and volumes have been placed by them.
		for key, value := range d.info.topology {
			if !metav1.HasLabel(node.ObjectMeta, key) {
				metav1.SetMetaDataLabel(&node.ObjectMeta, key, value)
			}
		}
	}
	delete(node.Annotations, nodeIDAnnotation)
	if len(ids) > 0 {
		encoded, _ := json.Marshal(ids) // Strings always encode.
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, nodeIDAnnotation, string(encoded))
	}
}

// withoutDeparted returns a map that is not nil.
func withoutDeparted(ids map[string]string, hasDeparted func(driver string) bool) map[string]string {
	kept := map[string]string{}
	maps.Copy(kept, ids)
	maps.DeleteFunc(kept, func(driver, _ string) bool { return hasDeparted(driver) })
	return kept
}

// hasDeparted reports whether the cluster should forget a driver. The caller holds the lock.
func (m *Manager) hasDeparted(name string) bool {
	if d := m.drivers[name]; d != nil {
		return d.info == nil
	}
	return m.driversAreKnown
}

// volumesInUse returns what must not be detached. The caller holds the lock.
func (m *Manager) volumesInUse(node *v1.Node) []v1.UniqueVolumeName {
	listed := sets.New(node.Status.VolumesInUse...)
	attached := sets.New[v1.UniqueVolumeName]()
	for _, a := range node.Status.VolumesAttached {
		attached.Insert(a.Name)
	}

	inUse := sets.New[v1.UniqueVolumeName]()
	for name := range listed {
		// A volume of another kind is another amender's, or a kubelet's.
		if _, isCSI := parseUniqueName(name); !isCSI || !m.recovered {
			inUse.Insert(name)
		}
	}
	for _, v := range m.volumes {
		// An inherited volume's driver may never say whether it attaches, but the Node shows it.
		name := v.uniqueName()
		if v.inUse || listed.Has(name) || attached.Has(name) {
			inUse.Insert(name)
		}
	}
	if inUse.Equal(listed) {
		return node.Status.VolumesInUse
	}
	return slices.Sorted(maps.Keys(inUse))
}

func parseUniqueName(name v1.UniqueVolumeName) (id volumeID, ok bool) {
	rest, isCSI := strings.CutPrefix(string(name), uniqueNamePrefix)
	id.driver, id.handle, ok = strings.Cut(rest, "^")
	return id, isCSI && ok && checkDriverName(id.driver) == nil
}
