package numa

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/nodekit/nodekit"
)

const nodeDir = "devices/system/node"

// ReadNodes returns the NUMA nodes in a Linux sysfs. A kernel without NUMA has node 0.
func ReadNodes(sysfs fs.FS) (found nodekit.NUMANodes, err error) {
	entries, err := fs.ReadDir(sysfs, nodeDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, err
	}
	for _, entry := range entries {
		id, err := strconv.Atoi(strings.TrimPrefix(entry.Name(), "node"))
		if err != nil {
			continue
		}
		if nodekit.NUMANode(id) == 0 {
			return 0, fmt.Errorf("the machine has NUMA node %d, and only those below %d are supported", id, maxNodes)
		}
		found |= nodekit.NUMANode(id)
	}
	return max(found, nodekit.NUMANode(0)), nil
}

// Dir is the directory of a node in sysfs.
func Dir(id int) string { return path.Join(nodeDir, "node"+strconv.Itoa(id)) }

// ReadDistances returns [Chooser.Distances].
func ReadDistances(sysfs fs.FS, all nodes) (*Distances, error) {
	ids := slices.Collect(all.All())
	var distances [maxNodes][maxNodes]int
	for _, id := range ids {
		file := path.Join(Dir(id), "distance")
		data, err := fs.ReadFile(sysfs, file)
		if err != nil {
			return nil, err
		}
		// It has a figure for each node that exists, whatever their numbers.
		fields := strings.Fields(string(data))
		if len(fields) != len(ids) {
			return nil, fmt.Errorf("%s has %d distances for %d nodes", file, len(fields), len(ids))
		}
		for i, field := range fields {
			distance, err := strconv.ParseUint(field, 10, 16)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", file, err)
			}
			distances[id][ids[i]] = int(distance)
		}
	}
	return newDistances(all, &distances), nil
}
