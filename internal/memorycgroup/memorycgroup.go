// Package memorycgroup reads what memory QoS has left in a cgroup v2 directory.
package memorycgroup

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/nodekit/nodekit"
)

// Read returns memory.min, memory.low and memory.high.
func Read(dir string) (nodekit.MemoryQoS, error) {
	var errs []error
	read := func(name string, atMax int64) int64 {
		content, err := os.ReadFile(filepath.Join(dir, name))
		text := strings.TrimSpace(string(content))
		if err != nil || text == "max" {
			errs = append(errs, err)
			return atMax
		}
		value, err := strconv.ParseInt(text, 10, 64)
		errs = append(errs, err)
		return value
	}
	const everything = 1 << 62
	values := nodekit.MemoryQoS{Min: read("memory.min", everything), Low: read("memory.low", everything), High: read("memory.high", 0)}
	return values, errors.Join(errs...)
}
