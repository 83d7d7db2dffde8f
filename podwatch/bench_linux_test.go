package podwatch_test

import (
	"context"
	"encoding/gob"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	benchWatchers = 1000
	// Each pod changes once, so no changes merge: a watcher's nth event is the nth change.
	benchPods = 500
	podSize   = 3000
	changeGap = time.Second / 50

	// socketEnv tells a copy of the benchmark to be the clients of that socket.
	socketEnv = "PODWATCH_BENCH_SOCKET"
)

// BenchmarkDelivery has 1,000 watchers follow 500 pods of about 3 KB, at 50 changes a second.
// Delivery is from SetStatus until a watcher has the event. The gRPC clients have a connection
// each, and a process of their own. The work is fixed, so run it with -benchtime 1x.
func BenchmarkDelivery(b *testing.B) {
	b.Run("in-process", func(b *testing.B) {
		pods := startWithPods(b, "")
		ends := watchAll(b, func(ctx context.Context, received func()) {
			for range pods.Watch(ctx, nil) {
				received()
			}
		})
		measureDelivery(b, changer(b, pods), ends)
	})
	b.Run("floor", func(b *testing.B) { benchmarkClients(b, serveBare, watchBare) })
	b.Run("bare-clients", func(b *testing.B) { benchmarkClients(b, servePods, watchBare) })
	b.Run("grpc-go-clients", func(b *testing.B) { benchmarkClients(b, servePods, watchWithLibrary) })
}

type (
	// A benchServer returns how to change its nth pod.
	benchServer func(b *testing.B, socket string) (change func(n int))
	benchClient func(ctx context.Context, b *testing.B, socket string, received func())
)

func servePods(b *testing.B, socket string) func(int) { return changer(b, startWithPods(b, socket)) }

func changer(b *testing.B, pods *podwatch.Broadcaster) func(int) {
	return func(n int) { check.Must(b, pods.SetStatus(types.UID(fmt.Sprint(n)), observed(1))) }
}

func startWithPods(b *testing.B, socket string) *podwatch.Broadcaster {
	pods, _ := start(b, podwatch.Options{Socket: socket})
	for i := range benchPods {
		pod := newPod(types.UID(fmt.Sprint(i)), 1)
		pod.Spec.Containers = []v1.Container{{Name: "main", Args: []string{strings.Repeat("x", podSize)}}}
		check.Must(b, pods.Put(pod))
	}
	return pods
}

// deliveries is what the watchers have seen.
type deliveries struct {
	// Arrivals has, for each watcher, the Unix time in nanoseconds of each change.
	Arrivals [][]int64
	// CPU is what their process has used for that.
	CPU time.Duration
}

// watchAll returns when all watchers have had their replay. Its result waits for the changes.
func watchAll(b *testing.B, watch func(ctx context.Context, received func())) (ends func() deliveries) {
	ctx, cancel := context.WithCancel(b.Context())
	arrivals := make([][]int64, benchWatchers)
	var replayed, delivered, running sync.WaitGroup
	replayed.Add(benchWatchers * (benchPods + 1))
	delivered.Add(benchWatchers * benchPods)
	for i := range arrivals {
		arrivals[i] = make([]int64, 0, benchPods)
		replay := benchPods + 1
		running.Go(func() {
			watch(ctx, func() {
				if replay--; replay >= 0 {
					replayed.Done()
					return
				}
				arrivals[i] = append(arrivals[i], time.Now().UnixNano())
				delivered.Done()
			})
		})
	}
	replayed.Wait()
	before := cpuTime(b)
	return func() deliveries {
		defer running.Wait()
		defer cancel()
		delivered.Wait()
		return deliveries{arrivals, cpuTime(b) - before}
	}
}

// benchmarkClients runs the watchers in a copy of this process, which reports on its third file.
func benchmarkClients(b *testing.B, serve benchServer, watch benchClient) {
	if socket := os.Getenv(socketEnv); socket != "" {
		reports := gob.NewEncoder(os.NewFile(3, "reports"))
		ends := watchAll(b, func(ctx context.Context, received func()) { watch(ctx, b, socket, received) })
		check.Must(b, reports.Encode(deliveries{}))
		check.Must(b, reports.Encode(ends()))
		return
	}
	socket := newSocket(b)
	change := serve(b, socket)
	reader, writer, err := os.Pipe()
	check.Must(b, err)
	defer reader.Close()
	clients := exec.Command(os.Args[0], "-test.run=^$", "-test.bench="+b.Name(), "-test.benchtime=1x")
	clients.Env, clients.ExtraFiles = append(os.Environ(), socketEnv+"="+socket), []*os.File{writer}
	check.Must(b, clients.Start())
	check.Must(b, writer.Close())
	reports := gob.NewDecoder(reader)
	next := func() (report deliveries) {
		check.Must(b, reports.Decode(&report))
		return report
	}
	next()
	seen := measureDelivery(b, change, next)
	b.ReportMetric(seen.CPU.Seconds()*1000/(benchPods*changeGap).Seconds(), "clients-millicores")
	check.Must(b, clients.Wait())
}

func measureDelivery(b *testing.B, change func(n int), ends func() deliveries) deliveries {
	var sent []int64
	ticks := time.NewTicker(changeGap)
	defer ticks.Stop()
	began, before := time.Now(), cpuTime(b)
	for i := range benchPods {
		<-ticks.C
		sent = append(sent, time.Now().UnixNano())
		change(i)
	}
	b.ReportMetric(benchPods/time.Since(began).Seconds(), "changes/s")
	b.ReportMetric((cpuTime(b)-before).Seconds()*1000/time.Since(began).Seconds(), "millicores")

	seen := ends()
	var delays []time.Duration
	for _, times := range seen.Arrivals {
		for n, at := range times {
			delays = append(delays, time.Duration(at-sent[n]))
		}
	}
	slices.Sort(delays)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(delays[len(delays)/2].Seconds()*1000, "p50-ms")
	b.ReportMetric(delays[len(delays)*99/100].Seconds()*1000, "p99-ms")
	return seen
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	check.Must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
