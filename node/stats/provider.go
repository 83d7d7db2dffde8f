package stats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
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
	// SystemCgroups maps the names of the summary's other system containers, which are
	// "kubelet", "runtime" and "misc", to their cgroups. Empty paths are ignored.
	SystemCgroups map[string]string
	// CgroupOfPod returns the path of a pod's cgroup, or "" if it has none. Without
	// one a pod has no totals, and the runtime supplies its containers' figures.
	// It is called concurrently.
	CgroupOfPod func(*v1.Pod) string

	// Volumes returns, by pod, the usage of volumes that have a file system or a device of
	// their own, as the Usage method of pod/volume does. It is called concurrently.
	Volumes func(context.Context) map[types.UID][]statsapi.VolumeStats

	// CgroupMount and ProcMount are where the host's /sys/fs/cgroup and /proc
	// are, if elsewhere.
	CgroupMount, ProcMount string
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
	opts.ProcMount = cmp.Or(opts.ProcMount, procfs.DefaultMountPoint)
	proc, err := procfs.NewFS(opts.ProcMount)
	if err != nil {
		return nil, fmt.Errorf("stats: Options.ProcMount: %w", err)
	}
	cgroups := newHierarchy(cmp.Or(opts.CgroupMount, "/sys/fs/cgroup"))
	return &Provider{nodeName: nodeName, pods: pods, runtime: client, opts: opts, cgroups: cgroups, proc: proc}, nil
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

// unlessGone drops the error of a file, cgroup or process that is no more.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.ESRCH) {
		return nil
	}
	return err
}
