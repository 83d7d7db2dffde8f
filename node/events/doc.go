// Package events publishes a node's Kubernetes events as the kubelet does: from
// the component "kubelet" on the node's host, with repeats counted rather than
// stored again, and with a flood about one object cut short. Events about OOM kills
// are never taken for part of a flood.
//
// A [Recorder] is a [nodekit.EventRecorder]. Hand it to the components and run it:
//
//	recorder, err := events.New(nodeName, events.Options{API: restConfig})
//	go recorder.Run(ctx)
//
// Recording never blocks. Events are best effort: they are dropped when the API
// server has been away for minutes, when a thousand are waiting, and when Run ends.
// Without an API server they are only logged.
package events
