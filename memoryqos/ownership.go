package memoryqos

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// fileSet is some of the three files of memory QoS.
type fileSet struct{ min, low, high bool }

var allFiles = fileSet{min: true, low: true, high: true}

func (s fileSet) union(other fileSet) fileSet {
	return fileSet{s.min || other.min, s.low || other.low, s.high || other.high}
}

func (s fileSet) intersection(other fileSet) fileSet {
	return fileSet{s.min && other.min, s.low && other.low, s.high && other.high}
}

func (s fileSet) names() (names []string) {
	if s.min {
		names = append(names, minFile)
	}
	if s.low {
		names = append(names, lowFile)
	}
	if s.high {
		names = append(names, highFile)
	}
	return names
}

func parseFileSet(mark string) fileSet {
	names := strings.Fields(mark)
	return fileSet{slices.Contains(names, minFile), slices.Contains(names, lowFile), slices.Contains(names, highFile)}
}

// differing returns the files in which a cgroup lacks the wanted values.
func differing(have, want nodekit.MemoryQoS) fileSet {
	page := int64(os.Getpagesize()) // The kernel keeps whole pages.
	return fileSet{have.Min/page != want.Min/page, have.Low/page != want.Low/page, have.High/page != want.High/page}
}

// overlay returns have, with the values of want in the files of the set.
func (s fileSet) overlay(have, want nodekit.MemoryQoS) nodekit.MemoryQoS {
	if s.min {
		have.Min = want.Min
	}
	if s.low {
		have.Low = want.Low
	}
	if s.high {
		have.High = want.High
	}
	return have
}

// governed returns the files that the policy has an opinion on.
func (p Policy) governed() fileSet {
	return fileSet{min: p.reserves(), low: p.reserves(), high: p.ThrottlingFactor > 0}
}

// ownedFiles returns the files that this policy governs, or an earlier one has left
// values in. They are marked as such before it returns. All others are left alone.
func (m *Manager) ownedFiles() (fileSet, error) {
	m.marking.Lock()
	defer m.marking.Unlock()
	if m.owned != nil {
		return *m.owned, nil
	}
	if m.inspector == nil {
		m.owned = &allFiles
		return allFiles, nil
	}
	mark, err := m.inspector.MemoryQoSMark()
	if err != nil {
		return fileSet{}, fmt.Errorf("finding out what memory QoS has set: %w", err)
	}
	owned := parseFileSet(mark).union(m.policy.governed())
	if owned != parseFileSet(mark) {
		if err := m.mark(owned); err != nil {
			return fileSet{}, err
		}
	}
	m.owned = &owned
	return owned, nil
}

// disownWhenUndone gives up the files that only an earlier policy governed, once
// every cgroup has had them made neutral.
func (m *Manager) disownWhenUndone() error {
	m.mu.Lock()
	undone := m.listed && len(m.inherited) == 0 && m.unprepared.Len() == 0
	m.mu.Unlock()
	m.marking.Lock()
	defer m.marking.Unlock()
	governed := m.policy.governed()
	// Without a list of what runs, any pod may be still to come.
	if !undone || m.inspector == nil || m.opts.Containers == nil || *m.owned == governed {
		return nil
	}
	if err := m.mark(governed); err != nil {
		return err
	}
	m.owned = &governed
	return nil
}

func (m *Manager) mark(owned fileSet) error {
	if err := m.inspector.SetMemoryQoSMark(strings.Join(owned.names(), " ")); err != nil {
		return fmt.Errorf("recording what memory QoS sets: %w", err)
	}
	return nil
}

// write gives a cgroup the wanted values, in those of the files that are owned.
func (m *Manager) write(ctx context.Context, path string, want nodekit.MemoryQoS, files fileSet) error {
	owned, err := m.ownedFiles()
	files = files.intersection(owned)
	if err != nil || path == "" || files == (fileSet{}) {
		return err
	}
	if m.inspector != nil {
		// If the cgroup can't be read, the write says why.
		if have, err := m.inspector.MemoryQoS(path); err == nil {
			if differing(have, want).intersection(files) == (fileSet{}) {
				return nil
			}
			want = files.overlay(have, want)
		}
	}
	if err := m.cgroups.SetMemoryQoS(ctx, path, want); err != nil {
		return fmt.Errorf("setting memory QoS of cgroup %s: %w", path, err)
	}
	return nil
}

// writeContainer is write for a container. Its pod is nil if that is unknown.
func (m *Manager) writeContainer(ctx context.Context, pod *v1.Pod, id nodekit.ContainerID, want nodekit.MemoryQoS) error {
	files, err := m.ownedFiles()
	if err != nil {
		return err
	}
	if have, known := m.readContainer(pod, id); known {
		files = files.intersection(differing(have, want))
	}
	if files == (fileSet{}) {
		return nil
	}
	contents, unified := filesOf(want), map[string]string{}
	for _, name := range files.names() {
		unified[name] = contents[name]
	}
	return m.opts.Containers.UpdateContainer(ctx, id, nodekit.CgroupValues{Unified: unified})
}

// readContainer fails for one that has exited, or that runs in a virtual machine.
func (m *Manager) readContainer(pod *v1.Pod, id nodekit.ContainerID) (values nodekit.MemoryQoS, known bool) {
	if m.inspector == nil || pod == nil {
		return values, false
	}
	path, err := m.inspector.ContainerPath(pod, id)
	if err == nil {
		values, err = m.inspector.MemoryQoS(path)
	}
	return values, err == nil
}
