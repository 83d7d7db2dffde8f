// Package userns gives each pod with hostUsers: false users and groups of its own, so that
// root in its containers is nobody on the host. It needs Linux.
//
//	ids, err := userns.New(userns.Options{RootDir: root, Runtime: runtime})
//	hooks = append(hooks, ids)
//
// The [Manager] is a hook that sets [nodekit.SandboxOptions.UserNamespace]. Tell pod/criruntime
// and pod/compat that there is one, in their Options.UserNamespaces. The runtime maps the
// same IDs on each of the pod's mounts, so files keep the owners that the containers see.
//
// # Which IDs
//
// A pod gets a block of [Options.IDsPerPod] IDs, at random, the same for users and groups.
// Blocks are aligned to their size. The first, which has the host's own IDs, is never given
// out, nor is one that has the invalid ID 4294967295.
//
// If the host has a user named kubelet with subordinate IDs, the blocks come from those. They
// are read with getsubids if that is installed, or else from /etc/subuid and /etc/subgid.
//
// A pod keeps its block until it has been cleaned up, whatever becomes of these settings.
// While no block is free, a new pod waits.
//
// # Files
//
// A pod's block is in the kubelet's pods/<uid>/userns, which is written before the block is
// used. If that is damaged or lost, the runtime is asked what the pod's sandbox has.
package userns
