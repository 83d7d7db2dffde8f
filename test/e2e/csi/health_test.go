//go:build e2e

package csi

import (
	"context"
	"fmt"
	"strings"
	"testing"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestVolumeHealth(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet reads a condition that CSI has removed, and does not call NodeGetVolumeHealth")
	w := newWorld(t)
	w.startDriver(storagev1.CSIDriverSpec{AttachRequired: new(false)}, csiapi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH)
	w.claim("data")
	pod := w.run(podWith("patient", "data"))
	waitAbnormal := func(value int) {
		t.Helper()
		series := fmt.Sprintf("kubelet_volume_stats_health_status_abnormal{namespace=%q,persistentvolumeclaim=\"data\"} %d\n", pod.Namespace, value)
		testbed.Eventually(t, series, func(context.Context) error {
			if !strings.Contains(w.get("/metrics"), series) {
				return fmt.Errorf("/metrics lacks %q", series)
			}
			// The API server drops the field, so only the node's own copy can show it.
			if listed := strings.Count(w.get("/pods"), `"volumeHealth"`); listed != value {
				return fmt.Errorf("/pods has volumeHealth %d times", listed)
			}
			return nil
		})
	}

	// The pod is older than the agent that checks its volume.
	w.node.StopAgent(t)
	w.node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.FeatureGates["CSIVolumeHealth"] = true })
	w.node.StartAgent(t)
	waitAbnormal(0)

	fault := w.driver.FaultFile("data")
	testbed.WriteFile(t, fault, "a path is down")
	event := pod.WaitEvent(t, "VolumeConditionAbnormal")
	check.Equal(t, "the event", []string{event.Type, event.Message}, []string{v1.EventTypeWarning, "Volume data: a path is down"})
	waitAbnormal(1)

	testbed.WriteFile(t, fault, "")
	waitAbnormal(0)
	w.remove(pod)
}
