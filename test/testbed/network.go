package testbed

import (
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
)

// The bed's own network namespace holds the tests and the control planes, and routes between the rest.
//
//	10.200.0.1      the bed, on the bridge that joins the machines
//	10.200.0.2      a guest, whose own bridge is joined to that one and has the machines
//	10.200.1.N      machine N, in a namespace of its own
//	10.201.N.0/24   the pods of machine N, on a bridge there
//	10.96.N.0/24    the Services of cluster N; the API server has the first address
const (
	bedIP   = "10.200.0.1"
	guestIP = "10.200.0.2"
	bridge  = "bed0"
)

var machineCount, clusterCount atomic.Int32

// nextIndex returns the next N for the addresses above.
func nextIndex(t TB, count *atomic.Int32) int32 {
	t.Helper()
	n := count.Add(1)
	if n > 254 {
		t.Fatalf("testbed: out of addresses: a bed has room for 254 nodes and 254 clusters in its life")
	}
	return n
}

// ownIP is the address of the namespace that the tests run in.
func ownIP() string {
	if InGuest() {
		return guestIP
	}
	return bedIP
}

func setUpNetwork() error {
	mac := append(net.HardwareAddr{2, 0}, net.ParseIP(ownIP()).To4()...)
	err := ip(
		"link set lo up",
		// Without an address of its own, a bridge takes the lowest of its ports', which come and go.
		"link add "+bridge+" address "+mac.String()+" up type bridge",
		"address add "+ownIP()+"/16 dev "+bridge,
	)
	if err != nil {
		return err
	}
	for _, setting := range [][2]string{
		{"ip_forward", "1"},
		{"conf/all/send_redirects", "0"},
		{"conf/" + bridge + "/send_redirects", "0"},
	} {
		if err := os.WriteFile("/proc/sys/net/ipv4/"+setting[0], []byte(setting[1]), 0); err != nil {
			return err
		}
	}
	return nil
}

// ip runs lines of ip(8) in the bed's network namespace.
func ip(lines ...string) error {
	_, err := ipBatch(lines...).output()
	return err
}

func ipBatch(lines ...string) program {
	cmd := command("ip", "-batch", "-")
	cmd.stdin = strings.Join(lines, "\n") + "\n"
	return cmd
}

// Listen returns a TCP listener whose address nodes and pods can reach. It is closed when the test ends.
func Listen(t TB) net.Listener {
	t.Helper()
	mustBeInside(t)
	listener, err := net.Listen("tcp", net.JoinHostPort(ownIP(), "0"))
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

// cniConfig is a pod network without NAT: the bed routes every pod's address.
func cniConfig(name, podCIDR string) []byte {
	return fmt.Appendf(nil, `{
  "cniVersion": "0.4.0",
  "name": %q,
  "plugins": [
    {
      "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
      "ipam": {"type": "host-local", "ranges": [[{"subnet": %q}]]}
    },
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
`, name, podCIDR)
}
