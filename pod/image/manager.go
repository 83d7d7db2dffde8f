package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/slots"
)

// Secrets reads the Secrets that pods name in imagePullSecrets.
type Secrets interface {
	// GetSecret is called before a pull, and before a pod first uses an image that
	// was pulled with a Secret. It should answer from a cache.
	GetSecret(ctx context.Context, namespace, name string) (*v1.Secret, error)
}

// Runtime is the part of a criclient.Client that a [Manager] uses.
type Runtime interface {
	RuntimeService() runtimeapi.RuntimeServiceClient
	ImageService() runtimeapi.ImageServiceClient
	Images(ctx context.Context, filter *runtimeapi.ImageFilter) iter.Seq2[*runtimeapi.Image, error]
	Containers(ctx context.Context, filter *runtimeapi.ContainerFilter) iter.Seq2[*runtimeapi.Container, error]
}

// Options configure a [Manager]. With the zero value, pulls are anonymous and
// unlimited, and no image is collected.
type Options struct {
	// MaxParallelPulls limits the pulls under way. Zero is no limit.
	MaxParallelPulls int
	// PullQPS limits the pulls begun each second, after a burst of PullBurst.
	// Zero is no limit.
	PullQPS, PullBurst int

	// Secrets may be nil on a node without an API server.
	Secrets Secrets
	// DockerConfigFiles are where the node's Docker config may be. The first that
	// can be read and parsed counts. It may name credential helpers, which are then
	// run, so only the node's owner may be able to write it. See [DockerConfigFiles].
	DockerConfigFiles []string
	// ProviderConfig is a CredentialProviderConfig file, or a directory of them.
	// ProviderBinDir holds the plugins that it names.
	ProviderConfig, ProviderBinDir string
	// ServiceAccounts is needed only by plugins that have tokenAttributes.
	ServiceAccounts corev1.ServiceAccountsGetter

	// MaySkipPull, if set, reports whether a pod's policy Always counts as IfNotPresent for
	// now, as on a node that has started without its network. The name of the pod's service
	// account then stands for its UID. It must not block.
	MaySkipPull func(pod *v1.Pod, image string) bool

	// Verification says which of the node's images a pod may use without the
	// credentials for them. The default is [NeverVerifyPreloadedImages].
	Verification VerificationPolicy
	// VerificationAllowlist is for [NeverVerifyAllowlistedImages]. It has names
	// without tag or digest, and prefixes of names that end in "/*".
	VerificationAllowlist []string
	// RootDir is the agent's root directory, which keeps the records of pulls across
	// restarts. Set it whenever Secrets or ServiceAccounts is set. Without it, no
	// image that came from a registry then counts as preloaded, since the program's
	// last run may have pulled it for one pod alone.
	RootDir string

	// SandboxImage is the runtime's sandbox image. The runtime would pull it
	// without credentials, so Run pulls it ahead with the node's.
	SandboxImage string

	// GC says when Run removes images.
	GC GCPolicy

	// Recorder gets the events of pods and of the node. It may be nil.
	Recorder nodekit.EventRecorder
	// OnPull, if set, is told of each image that is pulled for a pod: its size, and the
	// time that it took, with its wait for a turn. It must not block.
	OnPull func(bytes uint64, took time.Duration)
}

// Manager pulls and collects the images of one runtime. It is safe for concurrent use.
type Manager struct {
	nodeName  string
	client    Runtime
	service   runtimeapi.RuntimeServiceClient
	opts      Options
	keychain  keychain
	puller    *puller
	backOffs  backOffs
	records   *pullRecords
	allowlist allowlist
	usage     *usage
	sandbox   *sandboxImage // nil if none is named
	early     earlyPulls
	// earlySlots has the early pulls run in the order of need, and background runs them.
	earlySlots *slots.Queue
	background background.Group

	removedForAge, removedForSpace atomic.Uint64
	// collecting holds a token during a collection, so that one runs at a time.
	collecting chan struct{}
	// mounted has the image volumes of running containers, by ID. That token guards it.
	mounted map[string][]string
	// space returns the total and the available bytes of a filesystem.
	space func(path string) (capacity, available uint64, err error)
}

// New checks the options, and reads the configuration of credential providers.
// It writes nothing.
func New(nodeName string, client Runtime, opts Options) (*Manager, error) {
	if nodeName == "" || client == nil {
		return nil, errors.New("image: a node name and a CRI client are required")
	}
	if opts.MaxParallelPulls < 0 || opts.PullQPS < 0 || opts.PullBurst < 0 {
		return nil, errors.New("image: Options.MaxParallelPulls, PullQPS and PullBurst must not be negative")
	}
	if err := opts.GC.validate(); err != nil {
		return nil, fmt.Errorf("image: %w", err)
	}
	opts.Verification = cmp.Or(opts.Verification, NeverVerifyPreloadedImages)
	allowlist, err := parseVerification(opts.Verification, opts.VerificationAllowlist)
	if err != nil {
		return nil, fmt.Errorf("image: %w", err)
	}
	plugins, err := loadPlugins(opts.ProviderConfig, opts.ProviderBinDir, opts.ServiceAccounts)
	if err != nil {
		return nil, fmt.Errorf("image: %w", err)
	}
	m := &Manager{
		nodeName: nodeName, client: client, service: client.RuntimeService(), opts: opts,
		keychain:   keychain{secrets: opts.Secrets, files: opts.DockerConfigFiles, plugins: plugins, recorder: opts.Recorder},
		puller:     newPuller(client.ImageService(), opts),
		earlySlots: slots.NewQueue(min(cmp.Or(opts.MaxParallelPulls, maxEarlyPulls), maxEarlyPulls)),
		records:    newPullRecords(client, opts),
		allowlist:  allowlist,
		usage:      newUsage(),
		space:      filesystemSpace,

		collecting: make(chan struct{}, 1),
		mounted:    map[string][]string{},
	}
	if opts.SandboxImage != "" {
		name, err := parseName(opts.SandboxImage)
		if err != nil {
			return nil, fmt.Errorf("image: Options.SandboxImage: %w", err)
		}
		m.sandbox = &sandboxImage{name: name, tried: make(chan struct{}), waitUntil: time.Now().Add(sandboxImageWait)}
	}
	return m, nil
}

// Run collects garbage, keeps the sandbox image present, pulls for the [Prefetcher] and
// tidies the records of pulls until ctx ends, and then returns nil. Call it once.
func (m *Manager) Run(ctx context.Context) error {
	var loops sync.WaitGroup
	if m.sandbox != nil {
		loops.Go(func() { m.keepSandboxImage(ctx) })
	}
	loops.Go(func() { m.collectPeriodically(ctx) })
	loops.Go(func() { m.records.run(ctx) })
	loops.Go(func() { m.background.Run(ctx) })
	loops.Wait()
	return nil
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "image" }

// ConfigureContainer implements [nodekit.ContainerConfigurer]. It replaces the
// name in args.Options.Image with the image's ID and user.
func (m *Manager) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	r := request{pod: args.Pod, container: args.Container.Name, policy: args.Container.ImagePullPolicy}
	if args.Sandbox != nil {
		r.sandbox = *args.Sandbox
	}
	image, err := m.ensure(ctx, &r, cmp.Or(args.Options.Image.Ref, args.Container.Image))
	if err == nil {
		args.Options.Image = image
	}
	return err
}

// EnsureImage returns an image that a pod needs for something other than a
// container, such as a volume. It pulls as the source's policy says, with the pod's
// credentials, for the sandbox's runtime handler. The sandbox may be nil. The image
// is safe from collection until [Manager.CleanUpPod].
func (m *Manager) EnsureImage(ctx context.Context, pod *v1.Pod, source v1.ImageVolumeSource, sandbox *nodekit.SandboxOptions) (nodekit.Image, error) {
	r := request{pod: pod, policy: source.PullPolicy, sandbox: ptr.Deref(sandbox, nodekit.SandboxOptions{})}
	return m.ensure(ctx, &r, source.Reference)
}

// CleanUpPod implements [nodekit.Cleaner]. It gives up the pod's hold on its images.
func (m *Manager) CleanUpPod(_ context.Context, args nodekit.EndArgs) error {
	m.usage.release(args.UID)
	m.backOffs.forget(args.UID)
	return nil
}
