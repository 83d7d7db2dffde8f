package prober

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit"
)

const (
	benchPeriod = 10 * time.Second
	serverEnv   = "PROBER_BENCHMARK_SERVER"
)

// The endpoint is this binary run again, so that its CPU time isn't counted as the
// prober's. It prints its address, and serves until its input ends.
func init() {
	if os.Getenv(serverEnv) == "" {
		return
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	fmt.Println(listener.Addr())
	go func() {
		panic(http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ok") })))
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

func startEndpoint(b *testing.B) netip.AddrPort {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), serverEnv+"=1")
	in, _ := cmd.StdinPipe()
	out, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { in.Close(); _ = cmd.Wait() })
	lines := bufio.NewScanner(out)
	lines.Scan()
	return netip.MustParseAddrPort(lines.Text())
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func httpProbe(port int) *v1.Probe {
	return &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt(port)}}}
}

// BenchmarkSteady runs HTTP probes in real time, for one 10 s period an iteration.
// Lateness is from a probe's slot until its connection is open.
func BenchmarkSteady(b *testing.B) {
	for _, probes := range []int{220, 5000} {
		b.Run(fmt.Sprint("probes=", probes), func(b *testing.B) { benchmarkSteady(b, probes) })
	}
}

func benchmarkSteady(b *testing.B, probes int) {
	endpoint := startEndpoint(b)
	var mu sync.Mutex
	connected := make([][]time.Time, probes+1) // by port, which tells the probes apart
	dialer := net.Dialer{KeepAlive: -1}
	m, err := New(Options{Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, endpoint.String())
		now, port := time.Now(), netip.MustParseAddrPort(address).Port()
		mu.Lock()
		defer mu.Unlock()
		connected[port] = append(connected[port], now)
		return conn, err
	}})
	if err != nil {
		b.Fatal(err)
	}
	id := nodekit.ContainerID{Runtime: "bench", ID: "1"}
	for port := 1; port <= probes; port++ {
		pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "web", ReadinessProbe: httpProbe(port)}}}}
		pod.UID = types.UID(strconv.Itoa(port))
		m.Update(Target{
			Pod:       pod,
			State:     &nodekit.PodState{IPs: []netip.Addr{endpoint.Addr()}, Containers: []nodekit.ContainerState{{ID: id, Name: "web", Phase: nodekit.ContainerRunning}}},
			Published: &v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{{ContainerID: id.String(), Ready: true}}}, // steady at once
		})
	}
	ctx, cancel := context.WithCancel(b.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = m.Run(ctx) })
	time.Sleep(benchPeriod / 20) // off every slot of the small case

	before := cpuTime()
	for b.Loop() {
		time.Sleep(benchPeriod)
	}
	used := cpuTime() - before

	firstDue := make([]time.Time, probes+1)
	m.mu.Lock()
	for port := 1; port <= probes; port++ {
		c := m.pods[types.UID(strconv.Itoa(port))].containers["web"]
		firstDue[port] = c.workers[Readiness].seat.next(m.epoch, m.epoch)
	}
	m.mu.Unlock()
	cancel()
	running.Wait()

	var lateness []time.Duration
	for port, times := range connected {
		for _, at := range times {
			lateness = append(lateness, (at.Sub(firstDue[port])+benchPeriod)%benchPeriod)
		}
	}
	var passed, others uint64
	for stats := range m.Stats() {
		passed, others = passed+stats.Passed, others+stats.Failed+stats.Errored
	}
	if passed < uint64(probes*b.N) || others > 0 {
		b.Fatalf("%d attempts passed and %d did not, want %d to pass", passed, others, probes*b.N)
	}
	slices.Sort(lateness)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(lateness[len(lateness)*99/100].Seconds()*1000, "p99-late-ms")
	b.ReportMetric(used.Seconds()/b.Elapsed().Seconds()*1000, "millicores")
}

func BenchmarkCheckHTTP(b *testing.B) {
	endpoint := startEndpoint(b)
	request := Request{Probe: httpProbe(int(endpoint.Port())), Container: &v1.Container{}, PodIP: endpoint.Addr()}
	b.ReportAllocs()
	before := cpuTime()
	for b.Loop() {
		if result, err := Check(b.Context(), request, Options{}); err != nil || !result.Passed {
			b.Fatal(result, err)
		}
	}
	b.ReportMetric(float64(cpuTime()-before)/float64(b.N), "cpu-ns/op")
}
