// Package server is the node's HTTPS server: what the API server calls for
// kubectl logs, exec, attach, cp, debug and port-forward, and what monitoring
// scrapes. It has the kubelet's routes, and reads the kubelet's configuration.
//
//	https, err := server.New(nodeName, pods, server.Options{
//		Config: kubeletConfig, API: restConfig, Logs: reader, CRI: client,
//	})
//	https.Register("/metrics", collector)
//	go https.Run(ctx)
//
// An agent without CRI gives a [LogReader] and an [ExecFunc] of its own, and may add
// the routes for other streams with [Server.Handle].
//
// # Routes and rights
//
// Every request is authenticated, by client certificate or bearer token, and then
// authorized as a verb on a subresource of this Node. The verb follows from the
// method, except that a stream always needs create, though WebSocket opens one
// with GET.
//
//	/healthz                                   healthz, or else proxy
//	/pods                                      pods, or else proxy
//	/configz                                   configz, or else proxy
//	/metrics, /metrics/…                       metrics
//	/stats/…                                   stats
//	/containerLogs/NAMESPACE/POD/CONTAINER     proxy
//	/exec/NAMESPACE/POD[/UID]/CONTAINER        proxy, with create
//	/attach/NAMESPACE/POD[/UID]/CONTAINER      proxy, with create
//	/portForward/NAMESPACE/POD[/UID]           proxy, with create
//	/debug/pprof/…                             proxy
//
// Streams are passed to the runtime's own streaming server as they are, so they
// speak whichever versions of SPDY and WebSocket the runtime does.
//
// [Server.Handle] and [Server.Register] add routes and metrics, behind the same
// checks. Package node/stats has those for resource usage.
//
// A second, plain server on healthzPort answers /healthz alone, with no
// credentials. There is no read-only port.
//
// # The serving certificate
//
//   - With serverTLSBootstrap, it is requested from the cluster and renewed.
//     Handshakes fail until the first is issued.
//   - Otherwise it is tlsCertFile with tlsPrivateKeyFile.
//   - Without those, a self-signed one is made and kept in [Options.CertDir].
//
// Replaced certificate files count from the next connection, and a replaced
// clientCAFile from the next request. While a file is unreadable, or a
// certificate and its key don't match, the last good ones stay in use.
package server
