// Package image sees to it that a container's image is on the node, and removes
// the images that nothing needs.
//
// A [Manager] is a [nodekit.Hook]. Before each container is created it follows the
// pull policy, and gives the runtime the image's ID. An image that is present costs
// one call to the runtime. [Manager.EnsureImage] does the same for any other caller.
//
//	images, err := image.New(nodeName, client, image.Options{
//		Secrets: cache, GC: image.GCPolicy{HighPercent: 85, LowPercent: 80},
//	})
//	go images.Run(ctx)
//
// # Pulls
//
// Pods of one namespace that ask for the same image with the same credentials
// share one pull, which ends when none of them waits for it any more. Under the
// policy Always, a pod joins no pull that has begun, because its tag may have moved
// since. A pull that is over a limit in [Options] waits its turn, and those of critical
// pods go first.
//
// A failure is a [*nodekit.WaitError] with the kubelet's reason, and the manager
// records the kubelet's events itself:
//
//	InvalidImageName   the name or digest is malformed
//	ErrImageNeverPull  the image is absent, and the policy is Never
//	ImageInspectError  the runtime could not say whether it has the image
//	ErrImagePull       the pull has just failed
//	ImagePullBackOff   the next try is 10 s after that, doubling up to 5 minutes
//
// CRI-O's RegistryUnavailable and SignatureValidationFailed take the place of
// ErrImagePull.
//
// # Early pulls
//
// With the manager's [Prefetcher] before it, a new pod's absent images are pulled from
// its admission on, in the order of need, within the same limits and at most four at once.
// That costs one more call to the runtime for each image. If a container has to wait for
// an early pull's slot, that pull is cancelled and queued again, twice at most.
//
// The rest happens at a container's turn, as it would without: credentials are checked,
// the image is kept from garbage collection, and the pull's events and back-off are
// recorded. Under the policy Always, the tag is resolved again. Only the pod's first
// container goes on with an early pull that is still under way.
//
// # Credentials
//
// The credentials that match an image are tried in turn until one works: those in
// the pod's imagePullSecrets, then the node's Docker config, then those from
// credential provider plugins. Within each, the most specific match goes first.
// Only if none matches is the pull anonymous. Credentials are read anew for each
// pull, but for what a plugin allows to be cached.
//
// The node's Docker config may name a credential helper for a registry, in credHelpers,
// or for all, in credsStore. Then "docker-credential-<name> get" is run from PATH, for
// up to 30 s, and its login is tried before those in the file. A pod's Secret can't
// name a helper. What a helper prints is never logged.
//
// An image that was pulled with a pod's own credentials is only for pods that have
// those too. Any other must pull it, which the registry may refuse. See
// [VerificationPolicy]. The records of pulls are the kubelet's, below [Options.RootDir].
//
// # Garbage collection
//
// [Manager.Run] applies the [GCPolicy] periodically, least recently used image
// first. An image is never removed while
//
//   - the runtime pins it, or names it as its sandbox image in its verbose status,
//     or it is [Options.SandboxImage];
//   - a container was made from it, even one that has exited, or a running one
//     has it mounted;
//   - a pod is asking for it, or was given it and has not been cleaned up;
//   - it is younger than [GCPolicy.MinAge].
//
// Ages are kept in memory, so they start again with the agent.
package image
