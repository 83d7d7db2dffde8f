package heartbeat

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// lookupTimeout is short because cluster DNS may be a pod that hasn't started.
const lookupTimeout = 2 * time.Second

// hostNetwork is what choosing an address needs of the host.
type hostNetwork interface {
	lookup(ctx context.Context, name string) []netip.Addr
	has(ip netip.Addr) bool
	// defaultRoute returns the address of the default route's interface, in the
	// family of preferred if possible.
	defaultRoute(preferred netip.Addr) (netip.Addr, bool)
}

func explicit(nodeIPs []netip.Addr) bool { return len(nodeIPs) > 0 && !nodeIPs[0].IsUnspecified() }

// chooseIPs returns the node's addresses, from the kubelet's sources in its order.
func chooseIPs(ctx context.Context, name string, nodeIPs []netip.Addr, network hostNetwork) []netip.Addr {
	if explicit(nodeIPs) {
		return slices.Clone(nodeIPs)
	}
	if ip, err := netip.ParseAddr(name); err == nil {
		return []netip.Addr{ip}
	}
	preferred := netip.IPv4Unspecified()
	if len(nodeIPs) > 0 {
		preferred = nodeIPs[0]
	}
	resolved := slices.DeleteFunc(network.lookup(ctx, name), func(ip netip.Addr) bool {
		return !ip.IsGlobalUnicast() || !network.has(ip)
	})
	if len(resolved) > 0 {
		i := slices.IndexFunc(resolved, func(ip netip.Addr) bool { return ip.Is4() == preferred.Is4() })
		return []netip.Addr{resolved[max(i, 0)]}
	}
	if ip, ok := network.defaultRoute(preferred); ok {
		return []netip.Addr{ip}
	}
	return nil
}

// hostIPs picks a Node's primary address, internal before external, and the first
// of the other family. It returns fallback if the Node has none.
func hostIPs(addresses []v1.NodeAddress, fallback []netip.Addr) []netip.Addr {
	var ips []netip.Addr
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range addresses {
			ip, err := netip.ParseAddr(address.Address)
			if err != nil || address.Type != kind {
				continue
			}
			ip = ip.Unmap()
			sameFamily := func(other netip.Addr) bool { return other.Is4() == ip.Is4() }
			if !slices.ContainsFunc(ips, sameFamily) {
				ips = append(ips, ip)
			}
		}
	}
	if len(ips) == 0 {
		return fallback
	}
	return ips
}

type systemNetwork struct{}

func (systemNetwork) lookup(ctx context.Context, name string) []netip.Addr {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", name) // many nodes have no record
	for i, ip := range ips {
		ips[i] = ip.Unmap()
	}
	return ips
}

func (systemNetwork) has(ip netip.Addr) bool {
	addresses, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(addresses, func(address net.Addr) bool {
		subnet, ok := address.(*net.IPNet)
		return ok && subnet.IP.Equal(ip.AsSlice())
	})
}

func (systemNetwork) defaultRoute(preferred netip.Addr) (netip.Addr, bool) {
	found, err := utilnet.ResolveBindAddress(preferred.AsSlice())
	ip, ok := netip.AddrFromSlice(found)
	return ip.Unmap(), ok && err == nil
}
