package criruntime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// Client is the part of a [criclient.Client] that a [Runtime] uses.
type Client interface {
	RuntimeService() runtimeapi.RuntimeServiceClient
	ImageService() runtimeapi.ImageServiceClient
	Sandboxes(ctx context.Context, filter *runtimeapi.PodSandboxFilter) iter.Seq2[*runtimeapi.PodSandbox, error]
	Containers(ctx context.Context, filter *runtimeapi.ContainerFilter) iter.Seq2[*runtimeapi.Container, error]
	Events(ctx context.Context) iter.Seq[criclient.Event]
}

// Options configure a [Runtime]. The zero value gives the kubelet's defaults.
type Options struct {
	// RootDir holds termination messages, under pods/, seccomp profiles, under seccomp/,
	// and containers' checkpoints, under checkpoints/. The default is /var/lib/kubelet.
	RootDir string
	// PodLogsDir holds the containers' logs. The default is /var/log/pods.
	PodLogsDir string
	// LogLinksDir holds the links that log shippers read. The default is /var/log/containers.
	LogLinksDir string

	// SeccompDefault gives containers that name no seccomp profile the runtime's.
	SeccompDefault bool
	// AllowedUnsafeSysctls are names, or prefixes ending in *, that pods may set
	// beyond the safe ones. Each must be specific to a namespace.
	AllowedUnsafeSysctls []string
	// DefaultSysctls are set in each pod that has their namespace to itself, unless it
	// has its own value.
	DefaultSysctls map[string]string
	// UserNamespaces says that a hook sets [nodekit.SandboxOptions.UserNamespace].
	// Otherwise a pod with hostUsers: false is refused.
	UserNamespaces bool
	// ReportStopSignals fills in [nodekit.ContainerState.StopSignal]. An API server without the
	// gate ContainerStopSignals drops it, so each start of the agent would write every status.
	ReportStopSignals bool

	// Observer, if set, sees each relist.
	Observer nodekit.Observer
}

// Runtime runs pods through a CRI client. It is safe for concurrent use.
type Runtime struct {
	client Client
	cri    runtimeapi.RuntimeServiceClient
	opts   Options
	host   hostFacts

	name       atomic.Pointer[string]
	lastRelist atomic.Pointer[relistResult]
	turns      turns
	inventory  inventory
	// archives has the paths of the checkpoints that are being written.
	archives sync.Map
	// foundUnsettled tells Watch of an unsettled observation.
	foundUnsettled chan struct{}

	mu sync.Mutex
	// observed is what each pod's last observation found.
	observed map[types.UID]*podRecord
	// unstarted has the log link of each container between its creation and start.
	unstarted map[string]logLink
	// updates counts the calls of UpdateContainer, and lastUpdate has each instance's latest.
	updates    uint64
	lastUpdate map[string]uint64
	// recursiveHandlers has the last answer of recursiveReadOnly for each handler.
	recursiveHandlers map[string]bool
}

var (
	_ lifecycle.Runtime      = (*Runtime)(nil)
	_ nodekit.Execer         = (*Runtime)(nil)
	_ nodekit.Admitter       = (*Runtime)(nil)
	_ nodekit.LeftoverLister = (*Runtime)(nil)
)

// New returns a runtime. It makes no call, so the CRI runtime need not be up.
func New(client Client, opts Options) (*Runtime, error) {
	if client == nil {
		return nil, errors.New("criruntime: a client is required")
	}
	opts.RootDir = cmp.Or(opts.RootDir, "/var/lib/kubelet")
	opts.PodLogsDir = cmp.Or(opts.PodLogsDir, "/var/log/pods")
	opts.LogLinksDir = cmp.Or(opts.LogLinksDir, "/var/log/containers")
	for _, dir := range []string{opts.RootDir, opts.PodLogsDir, opts.LogLinksDir} {
		if !filepath.IsAbs(dir) {
			return nil, fmt.Errorf("criruntime: directory %q is not absolute, and the runtime has a working directory of its own", dir)
		}
	}
	if err := errors.Join(validateSysctlPatterns(opts.AllowedUnsafeSysctls), validateDefaultSysctls(opts.DefaultSysctls)); err != nil {
		return nil, err
	}
	opts.DefaultSysctls = maps.Clone(opts.DefaultSysctls)
	return &Runtime{
		client: client, cri: client.RuntimeService(), opts: opts, host: readHostFacts(), turns: turns{taken: map[string]chan struct{}{}},
		observed: map[types.UID]*podRecord{}, unstarted: map[string]logLink{}, lastUpdate: map[string]uint64{},
		recursiveHandlers: map[string]bool{}, inventory: inventory{pods: map[types.UID]*podFiles{}},
		foundUnsettled: make(chan struct{}, 1),
	}, nil
}

// HookName implements [nodekit.Hook].
func (*Runtime) HookName() string { return "criruntime" }

// runtimeName is the first part of container IDs, such as "containerd".
func (r *Runtime) runtimeName(ctx context.Context) (string, error) {
	if name := r.name.Load(); name != nil {
		return *name, nil
	}
	version, err := r.cri.Version(ctx, &runtimeapi.VersionRequest{})
	if err != nil {
		return "", plain(err)
	}
	r.name.Store(&version.RuntimeName)
	return version.RuntimeName, nil
}

// wholeSeconds rounds up, so that nothing is cut short.
func wholeSeconds(d time.Duration) int64 { return int64(math.Ceil(d.Seconds())) }

// runtimeError is a gRPC error that reads as the runtime's own message, since it
// ends up in pods' statuses.
type runtimeError struct{ err error }

func (e runtimeError) Error() string { return grpcstatus.Convert(e.err).Message() }
func (e runtimeError) Unwrap() error { return e.err }

func plain(err error) error {
	if err == nil {
		return nil
	}
	return runtimeError{err}
}

// unlessGone takes the absence of what was to be stopped or removed as a success.
func unlessGone(err error) error {
	if grpcstatus.Code(err) == codes.NotFound {
		return nil
	}
	return plain(err)
}
