// Package objects keeps the API objects that a node's pods refer to:
// ConfigMaps, Secrets, Services and RuntimeClasses.
//
//	cache, err := objects.New(clientset.CoreV1(), objects.Options{
//		RuntimeClasses: clientset.NodeV1(), Wake: control.Wake,
//	})
//	go cache.Run(ctx)
//
// A node may read only the ConfigMaps and Secrets that its own pods name, and
// only one by one. A [Cache] therefore holds one watch for each such object,
// shared by the pods that need it and closed when the last has gone. An
// immutable object is read for each new pod and not watched.
//
// The Cache is a hook, which is how it learns what pods refer to. Put it before
// the hooks that read from it (pod/image, pod/env, pod/volume), so that all of a
// pod's objects are fetched at once. Without package pod/lifecycle, call
// [Cache.PreparePod] and [Cache.CleanUpPod] yourself.
//
// The Cache also gives each sandbox the handler of its pod's RuntimeClass. While
// a class can't be read, a pod keeps the handler that it last had, so its restarts
// don't depend on the API server.
//
// The client may be nil, for a node without an API server. There are then no
// Services, and asking for anything else is an error.
package objects
