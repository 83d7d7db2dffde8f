package server

import (
	"cmp"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// podCollector counts pods and containers by their statuses.
type podCollector struct {
	pods                                          Pods
	running, containers, desired, active, mirrors *prometheus.Desc
}

func newPodCollector(pods Pods) *podCollector {
	return &podCollector{
		pods:       pods,
		running:    prometheus.NewDesc("kubelet_running_pods", "Pods that have a ready sandbox or a running container.", nil, nil),
		containers: prometheus.NewDesc("kubelet_running_containers", "Containers that have a running instance, and those that have an exited one.", []string{"container_state"}, nil),
		desired:    prometheus.NewDesc("kubelet_desired_pods", "Pods that the node is asked to run.", []string{"static"}, nil),
		active:     prometheus.NewDesc("kubelet_active_pods", "Desired pods that have not finished.", []string{"static"}, nil),
		mirrors:    prometheus.NewDesc("kubelet_mirror_pods", "Static pods that have a mirror.", nil, nil),
	}
}

func (c *podCollector) Describe(descs chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(c, descs)
}

func (c *podCollector) Collect(metrics chan<- prometheus.Metric) {
	var runningPods, running, exited, mirrors int
	desired, active := map[bool]int{}, map[bool]int{} // by whether static
	for snapshot := range c.pods.All() {
		static := snapshot.Source != nodekit.SourceAPI
		status := cmp.Or(snapshot.Status, &v1.PodStatus{})
		if !snapshot.Removed {
			desired[static]++
			if !podstatus.Terminal(status) {
				active[static]++
			}
			if static && snapshot.APICopy != nil {
				mirrors++
			}
		}
		before := running
		for container := range podstatus.Containers(status) {
			if container.State.Running != nil {
				running++
			}
			if container.State.Terminated != nil || container.LastTerminationState.Terminated != nil {
				exited++
			}
		}
		if running > before || slices.ContainsFunc(status.Conditions, isSandboxReady) {
			runningPods++
		}
	}
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	gauge(c.running, runningPods)
	gauge(c.containers, running, "running")
	gauge(c.containers, exited, "exited")
	gauge(c.mirrors, mirrors)
	for static, label := range map[bool]string{false: "", true: "true"} {
		gauge(c.desired, desired[static], label)
		gauge(c.active, active[static], label)
	}
}

func isSandboxReady(condition v1.PodCondition) bool {
	return condition.Type == v1.PodReadyToStartContainers && condition.Status == v1.ConditionTrue
}
