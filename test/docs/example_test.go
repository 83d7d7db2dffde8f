package docs_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/prober"
)

func Example_readme() {
	web, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer web.Close()
	listening := netip.MustParseAddrPort(web.Addr().String())
	probe := &v1.Probe{ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(int(listening.Port()))}}}
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "web", ReadinessProbe: probe}}}}
	address, changed := listening.Addr(), make(chan types.UID)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	probes, err := prober.New(prober.Options{OnChange: func(uid types.UID) { changed <- uid }})
	go probes.Run(ctx) //nolint:errcheck // It fails only if called twice.

	job := nodekit.ContainerID{Runtime: "slurm", ID: "4711"}
	probes.Update(prober.Target{Pod: pod, State: &nodekit.PodState{
		IPs:        []netip.Addr{address},
		Containers: []nodekit.ContainerState{{ID: job, Name: "web", Phase: nodekit.ContainerRunning, StartedAt: time.Now()}},
	}})
	ready := probes.Verdicts(<-changed)[job].Ready(&pod.Spec.Containers[0])

	fmt.Println(ready, err)
	// Output: true <nil>
}
