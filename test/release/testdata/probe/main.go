// Probe is a user's program that imports one of nodekit's packages.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit/prober"
)

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	address := netip.MustParseAddrPort(listener.Addr().String())
	result, err := prober.Check(context.Background(), prober.Request{
		Probe: &v1.Probe{
			ProbeHandler:   v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(int32(address.Port()))}},
			TimeoutSeconds: 60,
		},
		Container: &v1.Container{},
		PodIP:     address.Addr(),
	}, prober.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("passed:", result.Passed)
}
