// Package offline lets a node run its pods again after a reboot without its API server.
//
//	cache, err := offline.New(nodeName, pods, restConfig, offline.Options{RecallNode: beat.Recall, Wake: control.Wake})
//	err = cache.Load(ctx)
//	client, err := corev1.NewForConfig(cache.Config())
//	go cache.Run(ctx)
//
// A [Cache] has three parts to play:
//
//   - It is a source. If the API server has not listed the node's pods ten seconds after the
//     start, it recalls the saved ones into the store. A server that answers other requests
//     gets another minute.
//   - It is the way to that server. It notes what clients made from [Cache.Config] read for
//     pods, and gives them the same answers while the server is away. They need not know.
//   - It is a hook, and should be the first. It has a pod saved before each container starts.
//
// Three things are no reads of the API, and have a method each: [Cache.Certificates],
// [Cache.MaySkipPull] and [ComesBack].
//
// # What is kept
//
// Each pod has one file, which holds all that it needs:
//
//	the pod               with its start time and its containers' last instances
//	what it refers to     ConfigMaps, Secrets, PersistentVolumeClaims and their volumes,
//	                      ResourceClaims, its RuntimeClass and, if it was read, its ServiceAccount
//	what it was given     tokens, trust bundles and certificates
//	of the cluster        the Services in its variables, and the CSIDrivers if it may need one
//	of the Node           the labels, pod CIDRs and addresses
//
// A file is written only when that changes. Resource versions, readiness, the Node's
// conditions and the annotations of ConfigMaps are not in it. Changes that keep coming are
// written once a second, and those of Services twice a minute.
//
// The file goes when its pod ends, is being deleted, or gets the [Annotation]. It is ignored
// if another agent has removed the pod's directory, pods/<uid>, meanwhile.
//
// # While the API server is away
//
// The source never counts as synced, so nothing that the cache lacks is cleaned up. No status
// is written. Tokens and certificates are given out even if they have expired. A pod whose
// volume needs attaching waits, because the cluster may have given that to another node.
//
// The server's first list of pods replaces the recalled ones. Watches that the cache has
// answered then end, and tokens are renewed within half a minute.
package offline
