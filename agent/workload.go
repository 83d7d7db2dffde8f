package agent

import (
	"context"
	"errors"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/image"
	"github.com/nodekit/nodekit/pod/pacer"
	"github.com/nodekit/nodekit/pod/userns"
	"github.com/nodekit/nodekit/pod/volume"
)

// addUserNamespaces gives pods with hostUsers: false their IDs.
func (b *Builder) addUserNamespaces(context.Context) error {
	options := userns.Options{RootDir: b.Config.RootDir, Runtime: b.Runtime}
	if settings := b.Config.UserNamespaces; settings != nil {
		options.IDsPerPod = uint32(ptr.Deref(settings.IDsPerPod, 0))
	}
	ids, err := userns.New(options)
	if err != nil {
		return err
	}
	b.AddHook(ids)
	return nil
}

func (b *Builder) addObjects(context.Context) error {
	b.AddHook(b.Objects)
	return nil
}

// addImages pulls images, and removes those that are unused.
func (b *Builder) addImages(context.Context) error {
	cfg := b.Config
	options := image.Options{
		Recorder:     b.Recorder,
		OnPull:       b.Metrics.ImagePulled,
		SandboxImage: cfg.SandboxImage,

		MaxParallelPulls: cfg.ParallelImagePulls,
		PullQPS:          int(*cfg.RegistryPullQPS),
		PullBurst:        int(cfg.RegistryBurst),

		Secrets:           b.Objects,
		ServiceAccounts:   b.Client,
		DockerConfigFiles: image.DockerConfigFiles(cfg.RootDir),
		ProviderConfig:    cfg.ImageCredentialProviderConfig,
		ProviderBinDir:    cfg.ImageCredentialProviderBinDir,

		Verification:          image.VerificationPolicy(cfg.ImagePullCredentialsVerificationPolicy),
		VerificationAllowlist: cfg.PreloadedImagesVerificationAllowlist,

		GC: image.GCPolicy{
			HighPercent: int(*cfg.ImageGCHighThresholdPercent),
			LowPercent:  int(*cfg.ImageGCLowThresholdPercent),
			MinAge:      cfg.ImageMinimumGCAge.Duration,
			MaxAge:      cfg.ImageMaximumGCAge.Duration,
		},
	}
	// With the gate off the kubelet keeps no records, so what it pulls counts as preloaded later.
	if cfg.Enabled("KubeletEnsureSecretPulledImages") {
		options.RootDir = cfg.RootDir
	}
	if b.Offline != nil {
		options.MaySkipPull = b.Offline.MaySkipPull
	}
	images, err := image.New(cfg.NodeName, b.CRI, options)
	if err != nil {
		return err
	}
	b.images = images
	b.AddHook(images.Prefetcher(image.PrefetchOptions{}))
	b.AddHook(images)
	return nil
}

// restrictPrefetch keeps early pulls from going round a vendor's hooks. Those may rename or refuse
// an image before it is pulled, choose how the runtime pulls it, or open the way to its registry.
func (b *Builder) restrictPrefetch() {
	if _, ok := b.Hook(PrefetchHook).(*image.Prefetcher); !ok {
		return
	}
	hooks := b.Hooks()
	place := slices.Index(hooks, nodekit.Hook(b.images))
	switch {
	case place < 0, hasVendorHook[nodekit.ContainerConfigurer](b, hooks[:place]):
		b.DropHook(PrefetchHook)
	case hasVendorHook[nodekit.Preparer](b, hooks), hasVendorHook[nodekit.SandboxConfigurer](b, hooks):
		b.ReplaceHook(PrefetchHook, b.images.Prefetcher(image.PrefetchOptions{AwaitSandbox: true}))
	}
}

// hasVendorHook reports whether one of the hooks is an I, and not built in.
func hasVendorHook[I any](b *Builder, hooks []nodekit.Hook) bool {
	return slices.ContainsFunc(hooks, func(hook nodekit.Hook) bool {
		_, ok := hook.(I)
		return ok && !slices.Contains(b.builtIn, hook)
	})
}

func (b *Builder) addPacer(context.Context) error {
	b.AddHook(pacer.New(pacer.Options{}))
	return nil
}

// imageHook lets other parts use whichever hook looks after images in the end.
type imageHook struct{ b *Builder }

func (h imageHook) EnsureImage(ctx context.Context, pod *v1.Pod, source v1.ImageVolumeSource, sandbox *nodekit.SandboxOptions) (nodekit.Image, error) {
	images, ok := h.b.Hook(ImageHook).(volume.Images)
	if !ok {
		return nodekit.Image{}, errors.New("image volumes are not supported on this node")
	}
	return images.EnsureImage(ctx, pod, source, sandbox)
}

func (h imageHook) ReclaimUnused(ctx context.Context) (freed uint64, err error) {
	type reclaimer interface {
		ReclaimUnused(context.Context) (uint64, error)
	}
	if images, ok := h.b.Hook(ImageHook).(reclaimer); ok {
		return images.ReclaimUnused(ctx)
	}
	return 0, nil
}

func (b *Builder) addEnv(context.Context) error {
	b.AddHook(b.Env)
	return nil
}

func (b *Builder) addShutdown(context.Context) error {
	b.AddHook(b.Shutdown)
	return nil
}

// addCompat refuses what the node does not support. Hooks that are added later go before it.
func (b *Builder) addCompat(context.Context) (err error) {
	if b.guard, err = b.newGuard(); err != nil {
		return err
	}
	b.AddHook(b.guard)
	return nil
}

// refuseWhatWasDropped keeps pods from running without their devices or user namespaces.
func (b *Builder) refuseWhatWasDropped() error {
	if current, _ := b.Hook(CompatHook).(*compat.Guard); current != b.guard {
		return nil
	}
	isDropped := func(name string) bool { return b.Hook(name) == nil }
	if !slices.ContainsFunc([]string{ClaimsHook, DevicePluginHook, UserNamespacesHook}, isDropped) {
		return nil
	}
	guard, err := b.newGuard()
	if err == nil {
		b.ReplaceHook(CompatHook, guard)
	}
	return err
}

func (b *Builder) newGuard() (*compat.Guard, error) {
	options := compat.Options{
		Vetters:        b.Vetters(RuntimeHook, EnvHook, VolumeHook),
		ResourceClaims: b.Hook(ClaimsHook) != nil,
		UserNamespaces: b.Hook(UserNamespacesHook) != nil,
		Recorder:       b.Recorder,
	}
	if b.Hook(DevicePluginHook) == nil && !b.opts.Unprivileged {
		options.DeviceCheckpoint = compat.KubeletDeviceCheckpoint
	}
	return compat.New(options)
}
