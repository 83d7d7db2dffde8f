// Package registration finds node plugins as the kubelet does. A plugin puts a
// socket in <root>/plugins_registry and answers the registration protocol of
// k8s.io/kubelet/pkg/apis/pluginregistration/v1 on it. Removing the socket
// deregisters the plugin.
//
// A [Watcher] hands each plugin to the [Handler] for its [Type]. Package
// draplugin has the handler for DRA drivers; the watcher itself knows nothing of
// DRA, and serves CSI and device plugins as well.
//
// A registration that fails is retried, backing off to 30 s, for as long as the
// socket exists. So a socket that a dead plugin left behind costs one connection
// attempt in that time. It is never deleted, for it is not the agent's. A socket
// that is replaced is deregistered before its successor is registered.
//
// Subdirectories are searched too. Names that start with a dot are not.
package registration
