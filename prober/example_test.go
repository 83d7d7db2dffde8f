package prober_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/prober"
)

func Example() {
	// The "container" is a web server in this process.
	app := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer app.Close()
	address := netip.MustParseAddrPort(app.Listener.Addr().String())
	get := &v1.HTTPGetAction{Path: "/healthz", Port: intstr.FromInt(int(address.Port()))}
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{
		{Name: "web", ReadinessProbe: &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: get}}},
	}}}
	pod.UID = "pod-1"

	changed := make(chan types.UID)
	probes, err := prober.New(prober.Options{OnChange: func(uid types.UID) { changed <- uid }})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go probes.Run(ctx) //nolint:errcheck // It fails only if called twice.

	job := nodekit.ContainerID{Runtime: "slurm", ID: "4711"}
	err = probes.Update(prober.Target{Pod: pod, State: &nodekit.PodState{
		IPs:        []netip.Addr{address.Addr()},
		Containers: []nodekit.ContainerState{{ID: job, Name: "web", Phase: nodekit.ContainerRunning, StartedAt: time.Now()}},
	}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("ready:", probes.Verdicts(<-changed)[job].Ready(&pod.Spec.Containers[0]))
	// Output: ready: true
}

// An agent with its own scheduling, whose pods are reached through a tunnel.
func ExampleCheck() {
	tunnel := httptest.NewServer(http.NotFoundHandler())
	defer tunnel.Close()
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		fmt.Println("tunnelling to", address)
		return new(net.Dialer).DialContext(ctx, network, tunnel.Listener.Addr().String())
	}

	result, err := prober.Check(context.Background(), prober.Request{
		Probe:     &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("http")}}, TimeoutSeconds: 30},
		Container: &v1.Container{Ports: []v1.ContainerPort{{Name: "http", ContainerPort: 8080}}},
		PodIP:     netip.MustParseAddr("2001:db8::7"),
	}, prober.Options{Dial: dial})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Passed, result.Message)
	// Output:
	// tunnelling to [2001:db8::7]:8080
	// false HTTP probe failed with statuscode: 404
}
