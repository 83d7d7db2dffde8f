package stats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/fsusage"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// Pods is the part of pod/store that a [Provider] reads.
type Pods interface {
	Get(uid types.UID) *nodekit.PodSnapshot
	All() iter.Seq[*nodekit.PodSnapshot]
}

// Runtime is the part of a criclient.Client that a [Provider] uses.
type Runtime interface {
	RuntimeService() runtimeapi.RuntimeServiceClient
	ImageService() runtimeapi.ImageServiceClient
	ContainerStats(ctx context.Context, filter *runtimeapi.ContainerStatsFilter) iter.Seq2[*runtimeapi.ContainerStats, error]
}

// Options configure a [Provider]. The zero value has the kubelet's directories,
// and knows of no cgroups but the root.
type Options struct {
	// RootDir is the agent's directory. The default is /var/lib/kubelet.
	RootDir string
	// PodLogsDir holds containers' logs. The default is /var/log/pods.
	PodLogsDir string

	// PodsCgroup is the cgroup of all pods, as a path within the hierarchy, such
	// as /kubepods or /kubepods.slice.
	PodsCgroup string
	// QOSCgroups are those between PodsCgroup and the pods', such as /kubepods/burstable.
	QOSCgroups []string
	// SystemCgroups maps the names of the summary's other system containers, which are
	// "kubelet", "runtime" and "misc", to their cgroups. Empty paths are ignored.
	SystemCgroups map[string]string
	// SystemProcesses returns the process IDs of system containers, by the same names. One
	// that has no path in SystemCgroups is the cgroup that its process is in, unless that
	// is the root. IDs below 2 are ignored. It is called concurrently.
	SystemProcesses func() map[string]int
	// CgroupOfPod returns the path of a pod's cgroup, or "" if it has none. Without
	// one a pod has no totals, and the runtime supplies its containers' figures.
	// It is called concurrently.
	CgroupOfPod func(*v1.Pod) string

	// Volumes returns, by pod, the usage of volumes that have a file system or a device of
	// their own, as the Usage method of pod/volume does. It is called concurrently.
	Volumes func(context.Context) map[types.UID][]statsapi.VolumeStats
	// WalkPeriod is how long the summary shows what a walk found in a directory with
	// many files, before it has that walked again. The default is a minute.
	WalkPeriod time.Duration
	// OnMeasure, if set, is told how long each of the summary's walks took. The source is
	// "du", which is the kubelet's word for a walk. It must not block.
	OnMeasure func(source string, took time.Duration)

	// NodeInfo supplies the IDs that label the series machine_*. Without it they are
	// empty. It is called concurrently.
	NodeInfo func() v1.NodeSystemInfo

	// CgroupMount, ProcMount and SysMount are where the host's /sys/fs/cgroup, /proc
	// and /sys are, if elsewhere.
	CgroupMount, ProcMount, SysMount string
}

// A Provider measures one node. It is safe for concurrent use.
type Provider struct {
	nodeName string
	pods     Pods
	runtime  Runtime
	opts     Options

	cgroups hierarchy
	proc    procfs.FS
	rates   cpuRates
	walks   *walker
	// statfs is fsusage.Of, and hungFilesystems has those of its calls that do not return.
	statfs          func(path string) (*statsapi.FsStats, error)
	hungFilesystems background.Stragglers
	// containerCgroups has the cgroups of the last sample's containers, by their IDs. It
	// saves listing each pod's cgroup again.
	containerCgroups atomic.Pointer[map[string]string]
	// topology is what was last found, which holds until CPUs go on or off line.
	topology atomic.Pointer[topology]
}

// New returns a provider. It fails if /proc is missing.
func New(nodeName string, pods Pods, client Runtime, opts Options) (*Provider, error) {
	if nodeName == "" || pods == nil || client == nil {
		return nil, errors.New("stats: a node name, pods and a CRI client are required")
	}
	opts.RootDir = cmp.Or(opts.RootDir, poddir.DefaultRoot)
	opts.PodLogsDir = cmp.Or(opts.PodLogsDir, "/var/log/pods")
	if opts.CgroupOfPod == nil {
		opts.CgroupOfPod = func(*v1.Pod) string { return "" }
	}
	if opts.Volumes == nil {
		opts.Volumes = func(context.Context) map[types.UID][]statsapi.VolumeStats { return nil }
	}
	if opts.SystemProcesses == nil {
		opts.SystemProcesses = func() map[string]int { return nil }
	}
	if opts.OnMeasure == nil {
		opts.OnMeasure = func(string, time.Duration) {}
	}
	if opts.NodeInfo == nil {
		opts.NodeInfo = func() v1.NodeSystemInfo { return v1.NodeSystemInfo{} }
	}
	opts.SysMount = cmp.Or(opts.SysMount, "/sys")
	opts.ProcMount = cmp.Or(opts.ProcMount, procfs.DefaultMountPoint)
	proc, err := procfs.NewFS(opts.ProcMount)
	if err != nil {
		return nil, fmt.Errorf("stats: Options.ProcMount: %w", err)
	}
	cgroups := newHierarchy(cmp.Or(opts.CgroupMount, "/sys/fs/cgroup"))
	walks := newWalker(cmp.Or(opts.WalkPeriod, time.Minute), opts.OnMeasure)
	return &Provider{nodeName: nodeName, pods: pods, runtime: client, opts: opts, cgroups: cgroups, proc: proc, walks: walks, statfs: fsusage.Of}, nil
}

// container is a running instance of a container.
type container struct {
	name, id, image string
	started         time.Time
}

func runningContainers(status *v1.PodStatus) (running []container) {
	for id, c := range podstatus.Running(status) {
		running = append(running, container{c.Name, id.ID, c.Image, c.State.Running.StartedAt.Time})
	}
	return running
}

// isGone reports whether an error is that of a file, cgroup or process that is no more.
func isGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.ESRCH)
}

func unlessGone(err error) error {
	if isGone(err) {
		return nil
	}
	return err
}
