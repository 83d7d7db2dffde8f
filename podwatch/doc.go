// Package podwatch tells programs on a node about its pods, from the node's own
// view: static pods included, ahead of the API server, and while that is down.
//
// A [Broadcaster] serves watchers in the same process ([Broadcaster.Watch]) and,
// given [Options.Socket], the kubelet's Pods gRPC API, for which any client
// generated from k8s.io/kubelet/pkg/apis/pods/v1alpha1 will do. [Follow] is such a
// client, that also reconnects and works out what it missed.
//
// In an agent the broadcaster reads the store of package pod/store, and keeps no
// copy of it. Used alone it has a store of its own, fed by [Broadcaster.Put],
// [Broadcaster.SetStatus] and [Broadcaster.Forget].
//
//	broadcaster, err := podwatch.New(podwatch.Options{Store: pods, Socket: podwatch.SocketPath(rootDir)})
//	go broadcaster.Run(ctx)
//	for event := range broadcaster.Watch(ctx, nil) { ... }
//
// # Events
//
// A watch begins with an [Added] for each pod, in order of UID, and then a
// [Synced]. For each pod, Added is first and [Deleted] is last. Deleted comes when
// the store forgets the pod, which is after it has left its source and been
// cleaned up, and it carries the final status.
//
// [Modified] comes when a spec arrives, and again when the status has caught up.
// Every event has the node's newest status laid over the newest spec, so a status
// never steps back, and observedGeneration shows how far it lags. The API server's
// echo of a status is no change, so resourceVersion may be out of date.
//
// # Slow watchers
//
// The kubelet cuts off a watcher that falls 100 events behind. Here a slow watcher
// instead gets the latest state of each pod. It may skip Modified events, and pods
// that came and went unseen. It never misses the Deleted of a pod that it was told
// of, even if the UID has come back since, as a static pod's can.
//
// A stalled watcher holds a queue entry for each pod that exists, and the last
// state of each that it knew. It never holds up the store or another watcher.
//
// # The gRPC API
//
// Only the agent's own user may open the socket. As in the kubelet, every call
// fails with FAILED_PRECONDITION until all sources of pods have synced, and
// ListPods and GetPod share a limit of 100 calls a second, in bursts of 10.
package podwatch
