package critest

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Options configure a [Runtime]. The zero value is like containerd 2.
type Options struct {
	// Legacy makes the runtime like containerd 1.6. It answers Unimplemented
	// to streamed lists, events, metrics, RuntimeConfig and
	// UpdatePodSandboxResources, reports no image IDs, handlers or features,
	// answers NotFound when told to stop what it doesn't know, and refuses a
	// name that is taken with Unknown rather than FailedPrecondition.
	Legacy bool

	// Images names the images that are present from the start.
	Images []string

	// MaxMessageSize is the most that the runtime sends or accepts in one
	// message, in bytes. Zero means 16 MiB.
	MaxMessageSize int

	// BatchSize is the number of items in each message of a streamed list.
	// Zero means 5000.
	BatchSize int

	// RuntimeConfig is the answer to that call. Nil reports the cgroupfs driver.
	RuntimeConfig *runtimeapi.RuntimeConfigResponse

	// Handlers are the runtime handlers that a sandbox may ask for. Nil means
	// only the default one, whose name is empty.
	Handlers []*runtimeapi.RuntimeHandler

	// Features are reported by Status.
	Features *runtimeapi.RuntimeFeatures

	// StreamingURL starts the URLs that Exec, Attach and PortForward return,
	// which go on /exec/ID, /attach/ID and /portforward/ID. The test serves
	// them. If it is empty, those calls answer Unimplemented.
	StreamingURL string
}

// A Runtime is a fake container runtime. It is safe for concurrent use.
type Runtime struct {
	opts   Options
	server server
	faults *faults

	mu          sync.Mutex
	legacy      bool
	serial      int    // of the last ID made
	lastTime    int64  // the last timestamp made
	lastAddress uint16 // the host part of the last pod address
	names       map[string]string
	sandboxes   table[*sandbox]
	containers  table[*container]
	images      imageStore
	events      eventHub
	behavior    func(*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig) Behavior
	conditions  []*runtimeapi.RuntimeCondition
	podCIDR     string
}

// Start returns a runtime that is up and ready. Call [Runtime.Close] when done.
// It panics if an option is invalid.
func Start(opts Options) *Runtime {
	if opts.MaxMessageSize < 0 || opts.BatchSize < 0 {
		panic("critest: MaxMessageSize and BatchSize must not be negative")
	}
	opts.MaxMessageSize = cmp.Or(opts.MaxMessageSize, 16<<20)
	opts.BatchSize = cmp.Or(opts.BatchSize, 5000)
	if opts.RuntimeConfig == nil {
		opts.RuntimeConfig = &runtimeapi.RuntimeConfigResponse{
			Linux: &runtimeapi.LinuxRuntimeConfiguration{CgroupDriver: runtimeapi.CgroupDriver_CGROUPFS},
		}
	}
	if opts.Handlers == nil {
		opts.Handlers = []*runtimeapi.RuntimeHandler{{}}
	}
	r := &Runtime{
		opts:       opts,
		faults:     newFaults(),
		legacy:     opts.Legacy,
		names:      map[string]string{},
		sandboxes:  newTable[*sandbox](),
		containers: newTable[*container](),
		images:     imageStore{byID: map[string]*runtimeapi.Image{}, byName: map[string]string{}},
		conditions: []*runtimeapi.RuntimeCondition{
			{Type: runtimeapi.RuntimeReady, Status: true},
			{Type: runtimeapi.NetworkReady, Status: true},
		},
	}
	for _, name := range opts.Images {
		if _, err := r.images.pull(name); err != nil {
			panic(fmt.Sprintf("critest: Options.Images: %v", err))
		}
	}
	r.Up()
	return r
}

// SetLegacy changes [Options.Legacy]. Call it between [Runtime.Down] and
// [Runtime.Up] to upgrade or downgrade the runtime.
func (r *Runtime) SetLegacy(legacy bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.legacy = legacy
}

// newID returns 64 hex digits, the same ones in every run. The caller holds mu.
func (r *Runtime) newID() string {
	r.serial++
	return hashOf(strconv.Itoa(r.serial))
}

// now returns a timestamp later than all before it, even where the clock stands
// still, as in a synctest bubble. The caller holds mu.
func (r *Runtime) now() int64 {
	r.lastTime = max(r.lastTime+1, time.Now().UnixNano())
	return r.lastTime
}

// reserve takes a sandbox's or container's name. The caller holds mu.
func (r *Runtime) reserve(kind, name, id string) error {
	if holder, taken := r.names[name]; taken {
		code := codes.FailedPrecondition
		if r.legacy {
			code = codes.Unknown
		}
		return status.Errorf(code, "failed to reserve %s name %q: name %q is reserved for %q", kind, name, name, holder)
	}
	r.names[name] = id
	return nil
}

func hashOf(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}

// runtimeService and imageService keep the gRPC methods out of Runtime's API.
type (
	runtimeService struct {
		runtimeapi.UnimplementedRuntimeServiceServer
		*Runtime
	}
	imageService struct {
		runtimeapi.UnimplementedImageServiceServer
		*Runtime
	}
)
