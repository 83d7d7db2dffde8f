package status

// Remembered counts what the manager holds outside its store.
func (m *Manager) Remembered() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.writers) + len(m.finished)
}
