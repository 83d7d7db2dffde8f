package heartbeat

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"path"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// measureCapacity reads the host's resources from the file system at root.
func measureCapacity(root fs.FS, opts Options) (v1.ResourceList, error) {
	memory, err := totalMemory(root)
	if err != nil {
		return nil, err
	}
	// The agent may itself be confined to a few CPUs, so NumCPU is a last resort.
	cpus := cmp.Or(countCPUs(readLine(root, "sys/devices/system/cpu/online")), int64(runtime.NumCPU()))
	pods := int64(opts.MaxPods)
	if opts.PodsPerCore > 0 {
		pods = min(pods, cpus*int64(opts.PodsPerCore))
	}
	capacity := v1.ResourceList{
		v1.ResourceCPU:    *resource.NewQuantity(cpus, resource.DecimalSI),
		v1.ResourceMemory: *resource.NewQuantity(memory, resource.BinarySI),
		v1.ResourcePods:   *resource.NewQuantity(pods, resource.DecimalSI),
	}

	const hugePagesDir = "sys/kernel/mm/hugepages"
	pools, _ := fs.ReadDir(root, hugePagesDir) // absent if the kernel has none
	for _, pool := range pools {
		var kibibytes int64
		if _, err := fmt.Sscanf(pool.Name(), "hugepages-%dkB", &kibibytes); err != nil || product(kibibytes, 1024) == 0 {
			continue
		}
		pages, _ := strconv.ParseInt(readLine(root, path.Join(hugePagesDir, pool.Name(), "nr_hugepages")), 10, 64)
		name := v1.ResourceHugePagesPrefix + resource.NewQuantity(kibibytes<<10, resource.BinarySI).String()
		capacity[v1.ResourceName(name)] = *resource.NewQuantity(product(pages, kibibytes<<10), resource.BinarySI)
	}

	if opts.StorageDir != "" {
		size, err := fileSystemSize(opts.StorageDir)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", opts.StorageDir, err)
		}
		capacity[v1.ResourceEphemeralStorage] = *resource.NewQuantity(size, resource.BinarySI)
	}
	maps.Copy(capacity, opts.Capacity.DeepCopy())
	return capacity, nil
}

// fileSystemSize returns the size of the file system that dir is or will be on.
func fileSystemSize(dir string) (int64, error) {
	size, err := diskSize(dir)
	if parent := filepath.Dir(dir); errors.Is(err, fs.ErrNotExist) && parent != dir {
		return fileSystemSize(parent)
	}
	return size, err
}

// systemInfo describes the host. What can't be read stays empty.
func systemInfo(root fs.FS, version string) v1.NodeSystemInfo {
	osName := readField(root, "etc/os-release", "PRETTY_NAME=")
	osName = cmp.Or(osName, readField(root, "usr/lib/os-release", "PRETTY_NAME="))
	machineID := cmp.Or(readLine(root, "etc/machine-id"), readLine(root, "var/lib/dbus/machine-id"))
	info := v1.NodeSystemInfo{
		MachineID:       machineID,
		SystemUUID:      cmp.Or(readLine(root, "sys/class/dmi/id/product_uuid"), machineID),
		BootID:          readLine(root, "proc/sys/kernel/random/boot_id"),
		KernelVersion:   readLine(root, "proc/sys/kernel/osrelease"),
		OSImage:         strings.Trim(osName, `"'`),
		KubeletVersion:  version,
		OperatingSystem: runtime.GOOS,
		Architecture:    runtime.GOARCH,
	}
	if swap := readKibibytes(root, "SwapTotal"); swap > 0 {
		info.Swap = &v1.NodeSwapStatus{Capacity: &swap}
	}
	return info
}

// readKibibytes returns a figure from /proc/meminfo in bytes, or zero.
func readKibibytes(root fs.FS, key string) int64 {
	n, _ := strconv.ParseInt(strings.TrimSuffix(readField(root, "proc/meminfo", key+":"), " kB"), 10, 64)
	return product(n, 1024)
}

// product is zero unless it and both factors are positive.
func product(a, b int64) int64 {
	if a <= 0 || b <= 0 || a > math.MaxInt64/b {
		return 0
	}
	return a * b
}

// countCPUs returns the size of a list such as "0-3,8", or zero if it is none.
func countCPUs(list string) (count int64) {
	for item := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 16)
		last, lastErr := strconv.ParseUint(to, 10, 16)
		if firstErr != nil || lastErr != nil || last < first {
			return 0
		}
		count += int64(last-first) + 1
	}
	return count
}

func readLine(root fs.FS, name string) string { return readField(root, name, "") }

// readField returns the rest of the first line that starts with prefix, or "".
func readField(root fs.FS, name, prefix string) string {
	data, _ := fs.ReadFile(root, name)
	for line := range strings.Lines(string(data)) {
		if value, ok := strings.CutPrefix(line, prefix); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
