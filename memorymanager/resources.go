package memorymanager

import (
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// PinnedMemory returns what a container has been promised, which may be nothing.
func (m *Manager) PinnedMemory(pod *v1.Pod, container *v1.Container) (blocks []nodekit.MemoryBlock) {
	m.mu.Lock()
	defer m.mu.Unlock()
	g := m.ledger.pods[pod.UID][container.Name]
	for _, kind := range g.bytes.kinds() {
		blocks = append(blocks, nodekit.MemoryBlock{Type: kind, Bytes: g.bytes[kind], Nodes: g.nodes})
	}
	return blocks
}

// AllocatableMemory returns what each NUMA node offers, whether or not it is in use.
func (m *Manager) AllocatableMemory() (blocks []nodekit.MemoryBlock) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.static {
		return nil
	}
	machine := m.ledger.machine
	for node := range machine.nodes.All() {
		for _, kind := range machine.total[node].kinds() {
			if bytes := machine.allocatable(node, kind); bytes > 0 {
				blocks = append(blocks, nodekit.MemoryBlock{Type: kind, Bytes: bytes, Nodes: nodekit.NUMANode(node)})
			}
		}
	}
	return blocks
}

// PinnedContainers returns how many containers have been admitted with pinned memory.
func (m *Manager) PinnedContainers() uint64 { return m.pinned.Load() }
