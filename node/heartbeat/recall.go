package heartbeat

import (
	"maps"
	"net/netip"

	v1 "k8s.io/api/core/v1"
)

// Recall gives [Heartbeat.Node] the labels, pod CIDRs and addresses of a copy that an earlier
// agent saved, until the API server has answered. None of that is ever written, and no
// [Heartbeat.Await] is satisfied by it.
//
// An address that the host has lost is left out, unless a cloud provider gave it.
func (h *Heartbeat) Recall(saved *v1.Node) {
	recalled := newNode(h.name, h.opts)
	if saved.Labels != nil {
		recalled.Labels = maps.Clone(saved.Labels)
	}
	recalled.Spec.PodCIDRs = saved.Spec.PodCIDRs
	for _, address := range saved.Status.Addresses {
		ip, err := netip.ParseAddr(address.Address)
		if err != nil || h.opts.ExternalCloudProvider || h.network.has(ip) {
			recalled.Status.Addresses = append(recalled.Status.Addresses, address)
		}
	}
	h.update(func() { h.recalled = recalled })
}
