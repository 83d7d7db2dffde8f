package heartbeat

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestRecalledNodeServesOnlyUntilTheServerAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld()
		w.apiDown, w.routed = true, nil
		h, _ := w.start(t, Options{})
		h.Recall(&v1.Node{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"zone": "a"}},
			Spec:       v1.NodeSpec{PodCIDRs: []string{"10.1.0.0/24"}},
			Status: v1.NodeStatus{Addresses: []v1.NodeAddress{
				{Type: v1.NodeInternalIP, Address: "10.0.0.1"}, {Type: v1.NodeInternalIP, Address: "fd00::1"},
			}},
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		equal(t, "the wait for the server's copy has failed", h.Await(ctx, func(*v1.Node) bool { return true }) != nil, true)
		equal(t, "the zone", h.Node().Labels["zone"], "a")
		equal(t, "the addresses that the host still has", h.HostIPs(), ips("10.0.0.1"))
		w.edit(func() {
			equal(t, "the runtime's CIDRs", w.cidrs, prefixes("10.1.0.0/24"))
			w.apiDown = false
		}, time.Minute)

		equal(t, "the zone of a Node that is registered anew", h.Node().Labels["zone"], "")
		equal(t, "its CIDRs", len(h.Node().Spec.PodCIDRs), 0)
	})
}
