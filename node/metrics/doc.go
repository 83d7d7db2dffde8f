// Package metrics has the series of the kubelet's /metrics on a node's own machinery, with
// the kubelet's names, labels and buckets, so that its dashboards and alerts keep working.
//
// A [Metrics] derives counters and histograms from the operations that it observes and
// from the changes in a store of pods. Give it to the parts as their [nodekit.Observer],
// and register it with Prometheus. [Metrics.Transport] adds the API client's requests.
//
// What is not an operation is read at each scrape, by the collectors that the package's
// other functions return. They take plain functions, which the parts' methods fit, so the
// parts need not link Prometheus. One that does not answer in two seconds is left out of the
// scrape. There is no process-wide state.
//
// # Where the meaning differs
//
// The kubelet syncs a pod in one call, and here each step runs by itself. So the "create"
// of kubelet_pod_worker_duration_seconds lasts from a pod's admission to the start of its
// first container, or to the first step that fails. Each later step is an "update", a
// "kill" or a "sync", and the clean-up is "terminated".
//
// While the runtime's events flow, relists are far apart and yet nothing goes unnoticed. So
// kubelet_pleg_relist_interval_seconds leaves out the pauses that events have covered.
//
// Label values that come from outside, such as drivers' names and hooks' reasons, are
// bounded: after the first hundred, each new one is "other".
package metrics
