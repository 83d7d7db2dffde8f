package memorymanager

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/numa"
)

// maxBytes leaves room to add amounts up. A larger quantity's Value may wrap around.
const maxBytes = 1 << 56

// amounts are bytes of memory and of each size of huge page.
type amounts map[v1.ResourceName]int64

func (a amounts) kinds() []v1.ResourceName { return slices.Sorted(maps.Keys(a)) }

func isMemory(name v1.ResourceName) bool {
	return name == v1.ResourceMemory || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}

func formatBytes(bytes int64) string { return resource.NewQuantity(bytes, resource.BinarySI).String() }

// machine is the memory of each NUMA node, by the node's number. It is immutable.
type machine struct {
	nodes           nodekit.NUMANodes
	total, reserved map[int]amounts
}

// allocatable returns what a node offers to containers.
func (m *machine) allocatable(node int, kind v1.ResourceName) int64 {
	offered := m.total[node][kind] - m.reserved[node][kind]
	if kind != v1.ResourceMemory {
		return max(offered, 0)
	}
	for other, bytes := range m.total[node] {
		if other != v1.ResourceMemory {
			offered -= bytes
		}
	}
	return max(offered, 0)
}

func readMachine(sysfs fs.FS) (m *machine, err error) {
	m = &machine{total: map[int]amounts{}, reserved: map[int]amounts{}}
	if m.nodes, err = numa.ReadNodes(sysfs); err != nil {
		return nil, err
	}
	for node := range m.nodes.All() {
		if m.total[node], err = readNode(sysfs, numa.Dir(node)); err != nil {
			return nil, err
		}
	}
	return m, nil
}

// nodesWithMemory returns where a container that is not pinned may be.
func nodesWithMemory(sysfs fs.FS) (nodes nodekit.NUMANodes, _ error) {
	m, err := readMachine(sysfs)
	if err != nil {
		return 0, err
	}
	for node, total := range m.total {
		if total[v1.ResourceMemory] > 0 {
			nodes |= nodekit.NUMANode(node)
		}
	}
	return nodes, nil
}

func readNode(sysfs fs.FS, dir string) (amounts, error) {
	file := path.Join(dir, "meminfo")
	info, err := fs.ReadFile(sysfs, file)
	if err != nil {
		return nil, err
	}
	var kibibytes int64
	_, figure, _ := strings.Cut(string(info), "MemTotal:")
	if _, err := fmt.Sscan(figure, &kibibytes); err != nil {
		return nil, fmt.Errorf("%s has no MemTotal", file)
	}
	total := amounts{v1.ResourceMemory: kibibytes << 10}

	pools, err := fs.ReadDir(sysfs, path.Join(dir, "hugepages"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, pool := range pools {
		if _, err := fmt.Sscanf(pool.Name(), "hugepages-%dkB", &kibibytes); err != nil {
			continue
		}
		file := path.Join(dir, "hugepages", pool.Name(), "nr_hugepages")
		text, err := fs.ReadFile(sysfs, file)
		if err != nil {
			return nil, err
		}
		pages, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		total[v1.ResourceName(v1.ResourceHugePagesPrefix+formatBytes(kibibytes<<10))] = pages * kibibytes << 10
	}
	return total, nil
}

// reserve takes in reservedMemory. Unless nodeReserved is nil, it must add up to that.
func (m *machine) reserve(reservations []v1beta1.MemoryReservation, nodeReserved v1.ResourceList) error {
	sums := amounts{}
	for i, r := range reservations {
		node := int(r.NumaNode)
		if m.nodes&nodekit.NUMANode(node) == 0 {
			return fmt.Errorf("reservedMemory[%d].numaNode is %d, but the machine's nodes are %s", i, node, m.nodes)
		}
		if m.reserved[node] == nil {
			m.reserved[node] = amounts{}
		}
		for _, kind := range slices.Sorted(maps.Keys(r.Limits)) {
			switch bytes := r.Limits.Name(kind, resource.BinarySI).Value(); {
			case !isMemory(kind):
				return fmt.Errorf("reservedMemory[%d].limits: %q is neither memory nor huge pages", i, kind)
			case bytes <= 0:
				return fmt.Errorf("reservedMemory[%d].limits: %s must be above zero", i, kind)
			case m.reserved[node][kind] > 0:
				return fmt.Errorf("reservedMemory[%d].limits: %s is reserved twice on node %d", i, kind, node)
			default:
				m.reserved[node][kind] = bytes
				sums[kind] += bytes
			}
		}
	}
	if sums[v1.ResourceMemory] == 0 {
		return errors.New("reservedMemory: the Static memory policy needs some memory to be reserved")
	}
	if nodeReserved == nil {
		return nil
	}
	for kind := range nodeReserved {
		if isMemory(kind) {
			sums[kind] += 0
		}
	}
	for _, kind := range sums.kinds() {
		if want := nodeReserved.Name(kind, resource.BinarySI).Value(); sums[kind] != want {
			return fmt.Errorf("reservedMemory: %s adds up to %s, but kubeReserved, systemReserved and evictionHard to %s", kind, formatBytes(sums[kind]), formatBytes(want))
		}
	}
	return nil
}
