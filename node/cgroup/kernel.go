package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"
	"github.com/opencontainers/cgroups/manager"
	"golang.org/x/sys/unix"
)

// kernel hides the cgroup version and driver. Reading a cgroup that does not exist
// gives fs.ErrNotExist.
type kernel interface {
	exists(path string) bool
	// create and remove succeed if there is nothing to do.
	create(path string) error
	remove(path string) error
	set(path string, values controls) error
	// inheritCPUs gives a v1 cpuset the CPUs of its parent, and reports whether it lacked any.
	inheritCPUs(path string) (bool, error)
	// bequeathCPUs has new cgroups below a v1 cpuset begin with its CPUs and memory nodes. To fill
	// an empty one takes writes, for each of which the kernel visits all cpusets.
	bequeathCPUs(path string) error
	// groupOOMKills sets memory.oom.group, unless it is set.
	groupOOMKills(path string) error

	// dir is the directory that has a controller's files.
	dir(controller, path string) string
	children(path string) ([]string, error)
	hasProcesses(path string) (bool, error)
	limitsSwap(path string) bool
	cpu(path string) (cpuControls, error)
	// memoryLimit is zero if there is none.
	memoryLimit(path string) (int64, error)
	memoryUsage(path string) (int64, error)
}

// controls are values to write. A zero field changes nothing.
type controls struct {
	shares        int64
	quota, period time.Duration
	memory, pids  int64
	hugePages     map[string]uint64
	// files are cgroup v2 files and their content.
	files map[string]string
}

// cpuControls are values that were read.
type cpuControls struct {
	// weight is cpu.weight or, on cgroup v1, cpu.shares.
	weight int64
	// quota is not positive if there is none.
	quota, period time.Duration
}

// cgroupFS is the host's kernel.
type cgroupFS struct {
	v2, systemd bool
	// mounts maps each v1 controller, and "" for the v2 hierarchy, to its directory.
	mounts func() (map[string]string, error)
}

func newCgroupFS(v2, systemd bool) *cgroupFS {
	return &cgroupFS{v2: v2, systemd: systemd, mounts: sync.OnceValues(func() (map[string]string, error) {
		root, err := manager.New(&cgroups.Cgroup{Path: "/", Resources: &cgroups.Resources{SkipDevices: true}})
		if err != nil {
			return nil, fmt.Errorf("finding the cgroup hierarchies: %w", err)
		}
		return root.GetPaths(), nil
	})}
}

// dir is the directory of a cgroup that has a controller's files, or "" if there is none.
func (k *cgroupFS) dir(controller, cgroup string) string {
	if k.v2 {
		controller = ""
	}
	mounts, _ := k.mounts() // open reports it.
	if mounts[controller] == "" {
		return ""
	}
	return path.Join(mounts[controller], cgroup)
}

func (k *cgroupFS) open(cgroup string) (cgroups.Manager, error) {
	mounts, err := k.mounts()
	if err != nil {
		return nil, err
	}
	dirs := make(map[string]string, len(mounts))
	for controller, mount := range mounts {
		dirs[controller] = path.Join(mount, cgroup)
	}
	config := &cgroups.Cgroup{Path: cgroup, Resources: &cgroups.Resources{SkipDevices: true}}
	if k.systemd {
		config.Systemd, config.Path, config.Name, config.Parent = true, "", path.Base(cgroup), "-.slice"
		if parent := path.Dir(cgroup); parent != "/" {
			config.Parent = path.Base(parent)
		}
	}
	return manager.NewWithPaths(config, dirs)
}

func (k *cgroupFS) exists(cgroup string) bool {
	return cgroups.PathExists(k.dir("cpu", cgroup)) || cgroups.PathExists(k.dir("memory", cgroup))
}

func (k *cgroupFS) create(cgroup string) error {
	m, err := k.open(cgroup)
	if err == nil {
		err = m.Apply(-1) // with no process
	}
	if err != nil {
		return fmt.Errorf("creating cgroup %s: %w", cgroup, err)
	}
	return nil
}

func (k *cgroupFS) set(cgroup string, values controls) error {
	resources := &cgroups.Resources{
		SkipDevices: true, SkipFreezeOnSet: true,
		Memory: values.memory, CpuQuota: values.quota.Microseconds(), CpuPeriod: uint64(values.period.Microseconds()),
		Unified: values.files,
	}
	if values.quota == unlimited {
		resources.CpuQuota = -1
	}
	if !k.v2 {
		resources.CpuShares = uint64(values.shares)
	} else if values.shares != 0 {
		resources.CpuWeight = uint64(weightOf(values.shares))
	}
	liftsPIDLimit := values.pids == unlimited && k.hasFile("pids", cgroup, "pids.max")
	if values.pids > 0 || liftsPIDLimit {
		resources.PidsLimit = &values.pids
	}
	for size, limit := range values.hugePages {
		// Many kernels have huge pages but not their controller.
		if k.hasFile("hugetlb", cgroup, "hugetlb."+size+k.either(".max", ".limit_in_bytes")) {
			resources.HugetlbLimit = append(resources.HugetlbLimit, &cgroups.HugepageLimit{Pagesize: size, Limit: limit})
		}
	}
	m, err := k.open(cgroup)
	if err == nil {
		err = m.Set(resources)
	}
	if err != nil {
		return fmt.Errorf("configuring cgroup %s: %w", cgroup, err)
	}
	return nil
}

func (k *cgroupFS) inheritCPUs(cgroup string) (bool, error) {
	const file = "cpuset.cpus"
	dir := k.dir("cpuset", cgroup)
	if dir == "" {
		return false, nil
	}
	have, haveErr := cgroups.ReadFile(dir, file)
	want, wantErr := cgroups.ReadFile(path.Dir(dir), file)
	err := cmp.Or(haveErr, wantErr)
	if err == nil && have != want {
		err = cgroups.WriteFile(dir, file, want)
	}
	if errors.Is(err, unix.ENODEV) { // It was removed while the file was open.
		err = fs.ErrNotExist
	}
	return err == nil && have != want, err
}

func (k *cgroupFS) bequeathCPUs(cgroup string) error {
	const file = "cgroup.clone_children"
	if !k.hasFile("cpuset", cgroup, file) {
		return nil
	}
	return cgroups.WriteFile(k.dir("cpuset", cgroup), file, "1")
}

func (k *cgroupFS) groupOOMKills(cgroup string) error {
	const file = "memory.oom.group"
	if grouped, err := k.number("memory", cgroup, file); err != nil || grouped == 1 {
		return err
	}
	return cgroups.WriteFile(k.dir("memory", cgroup), file, "1")
}

func (k *cgroupFS) remove(cgroup string) error {
	m, err := k.open(cgroup)
	if err != nil {
		return err
	}
	found := false
	for _, dir := range m.GetPaths() {
		found = found || cgroups.PathExists(dir)
	}
	if !found {
		return nil
	}
	pids, _ := cgroups.GetAllPids(k.dir("memory", cgroup)) // If any is missed, Destroy fails.
	for _, pid := range pids {
		if pid > 0 { // Those of other PID namespaces are listed as 0.
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
	if err := m.Destroy(); err != nil {
		return fmt.Errorf("removing cgroup %s: %w", cgroup, err)
	}
	return nil
}

// children looks in every hierarchy, since a crash may leave a cgroup in only some.
func (k *cgroupFS) children(cgroup string) ([]string, error) {
	mounts, err := k.mounts()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, mount := range mounts {
		entries, err := os.ReadDir(path.Join(mount, cgroup))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			if entry.IsDir() {
				names = append(names, entry.Name())
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func (k *cgroupFS) hasProcesses(cgroup string) (bool, error) {
	pids, err := cgroups.GetAllPids(k.dir("memory", cgroup))
	return len(pids) > 0, err
}

// limitsSwap looks at the caller's own cgroup if it is given none.
func (k *cgroupFS) limitsSwap(cgroup string) bool {
	if cgroup == "" && k.v2 {
		own, _ := cgroups.ParseCgroupFile("/proc/self/cgroup")
		cgroup = own[""]
	}
	return k.hasFile("memory", cgroup, k.either("memory.swap.max", "memory.memsw.limit_in_bytes"))
}

func (k *cgroupFS) cpu(cgroup string) (cpuControls, error) {
	weight, err := k.number("cpu", cgroup, k.either("cpu.weight", "cpu.shares"))
	if err != nil {
		return cpuControls{}, err
	}
	files := []string{"cpu.max"}
	if !k.v2 {
		files = []string{"cpu.cfs_quota_us", "cpu.cfs_period_us"}
	}
	var fields []string
	for _, file := range files {
		content, err := cgroups.ReadFile(k.dir("cpu", cgroup), file)
		if errors.Is(err, fs.ErrNotExist) { // The kernel was built without quotas.
			return cpuControls{weight: weight}, nil
		} else if err != nil {
			return cpuControls{}, err
		}
		fields = append(fields, strings.Fields(content)...)
	}
	if len(fields) != 2 {
		return cpuControls{}, fmt.Errorf("cgroup %s has the CPU quota %q", cgroup, fields)
	}
	if fields[0] == "max" {
		return cpuControls{weight: weight}, nil
	}
	quota, quotaErr := strconv.ParseInt(fields[0], 10, 64)
	period, periodErr := strconv.ParseInt(fields[1], 10, 64)
	return cpuControls{weight, time.Duration(quota) * time.Microsecond, time.Duration(period) * time.Microsecond}, errors.Join(quotaErr, periodErr)
}

func (k *cgroupFS) memoryLimit(cgroup string) (int64, error) {
	limit, err := k.number("memory", cgroup, k.either("memory.max", "memory.limit_in_bytes"))
	if limit > maxAmount { // cgroup v1 has no word for it.
		limit = 0
	}
	return limit, err
}

func (k *cgroupFS) memoryUsage(cgroup string) (int64, error) {
	return k.number("memory", cgroup, k.either("memory.current", "memory.usage_in_bytes"))
}

func (k *cgroupFS) number(controller, cgroup, file string) (int64, error) {
	n, err := fscommon.GetCgroupParamUint(k.dir(controller, cgroup), file)
	if errors.Is(err, unix.ENODEV) { // It was removed while the file was open.
		err = fmt.Errorf("cgroup %s: %w", cgroup, fs.ErrNotExist)
	}
	return int64(min(n, math.MaxInt64)), err
}

func (k *cgroupFS) hasFile(controller, cgroup, file string) bool {
	dir := k.dir(controller, cgroup)
	return dir != "" && cgroups.PathExists(path.Join(dir, file))
}

func (k *cgroupFS) either(v2, v1 string) string {
	if k.v2 {
		return v2
	}
	return v1
}
