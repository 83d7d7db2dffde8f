package main

import (
	"github.com/nodekit/nodekit/pod/image"
	"github.com/nodekit/nodekit/pod/objects"
)

// addImages pulls images, and removes those that are unused.
func (a *agent) addImages(cache *objects.Cache) {
	cfg := a.cfg
	// With the gate off the kubelet keeps no records, so what it pulls counts as preloaded later.
	var recordsRoot string
	if cfg.Enabled("KubeletEnsureSecretPulledImages") {
		recordsRoot = cfg.RootDir
	}
	a.images = must(image.New(cfg.NodeName, a.cri, image.Options{
		Recorder: a.recorder, SandboxImage: cfg.SandboxImage,
		MaxParallelPulls: cfg.ParallelImagePulls, PullQPS: int(*cfg.RegistryPullQPS), PullBurst: int(cfg.RegistryBurst),
		Secrets: cache, ServiceAccounts: a.core, DockerConfigFiles: image.DockerConfigFiles(cfg.RootDir),
		ProviderConfig: cfg.ImageCredentialProviderConfig, ProviderBinDir: cfg.ImageCredentialProviderBinDir,
		RootDir:               recordsRoot,
		Verification:          image.VerificationPolicy(cfg.ImagePullCredentialsVerificationPolicy),
		VerificationAllowlist: cfg.PreloadedImagesVerificationAllowlist,
		GC: image.GCPolicy{
			HighPercent: int(*cfg.ImageGCHighThresholdPercent), LowPercent: int(*cfg.ImageGCLowThresholdPercent),
			MinAge: cfg.ImageMinimumGCAge.Duration, MaxAge: cfg.ImageMaximumGCAge.Duration,
		},
	}))
}
