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
//	/healthz, /healthz/CHECK                   healthz, or else proxy
//	/pods, /runningpods, /explain              pods, or else proxy
//	/configz                                   configz, or else proxy
//	/metrics, /metrics/…                       metrics
//	/stats/…                                   stats
//	/logs/…                                    log
//	/statusz                                   statusz
//	/flagz                                     configz
//	/checkpoint/NAMESPACE/POD/CONTAINER        checkpoint
//	/containerLogs/NAMESPACE/POD/CONTAINER     proxy
//	/run/NAMESPACE/POD[/UID]/CONTAINER         proxy, with create
//	/exec/NAMESPACE/POD[/UID]/CONTAINER        proxy, with create
//	/attach/NAMESPACE/POD[/UID]/CONTAINER      proxy, with create
//	/portForward/NAMESPACE/POD[/UID]           proxy, with create
//	/debug/pprof/…                             proxy
//	/debug/flags/v                             proxy, with update
//
// Streams are passed to the runtime's own streaming server as they are, so they
// speak whichever versions of SPDY and WebSocket the runtime does.
//
// [Server.Handle] and [Server.Register] add routes and metrics, behind the same
// checks. Package node/stats has those for resource usage. Its collectors are
// [TextCollector]s, which spare a scrape the work of a registry.
//
// A second, plain server on healthzPort answers /healthz alone, with no
// credentials. If readOnlyPort is set, a third shows anyone /healthz, /pods,
// /stats/summary, /metrics and its cadvisor, probes, resource and slis. It has no
// other route that a program adds.
//
// Turning off enableDebuggingHandlers removes /runningpods, and every route in the
// table from /logs down.
//
// # Health
//
// /healthz runs the checks ping, log and syncloop, and those of [Server.AddHealthCheck].
// With ?verbose, or if one fails, it has a line for each. ?exclude=NAME skips one, and may
// be repeated. /metrics/slis counts the results. Nothing runs while nobody asks.
//
// /healthz/NAME runs one check. Only there, and only on the HTTPS port, is the reason for
// a failure shown. It is also logged, when a request first finds it.
//
// # The node's logs
//
// /logs has the files and listings of [Options.NodeLogDir], unless
// enableSystemLogHandler is off. A link is followed only if it ends inside that
// directory, as those in /var/log/containers do.
//
// With enableSystemLogQuery, /logs/?query=NAME asks for one file, if NAME has a slash,
// or else for a service. There may be four services. One's log comes from journalctl
// if the journal has NAME.service, or else from the file NAME, NAME.log or
// NAME/NAME.log. Only the journal can be filtered, by sinceTime, untilTime, tailLines,
// pattern and boot. After 30 s, the connection of a query for services is cut.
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
