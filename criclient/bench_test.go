package criclient_test

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	upstream "k8s.io/cri-client/pkg"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

const (
	// socketEnv makes the test binary a runtime that listens on that path.
	socketEnv       = "CRICLIENT_BENCH_SOCKET"
	benchContainers = 100_000
)

func TestMain(m *testing.M) {
	if path := os.Getenv(socketEnv); path != "" {
		serveContainers(path)
		return
	}
	if err := flag.Set("rapid.seed", "1"); err != nil { // the command line can override it
		log.Fatal(err)
	}
	goleak.VerifyTestMain(m)
}

// serveContainers serves containers of 1.5 KB until standard input closes.
func serveContainers(path string) {
	n := newNode(critest.Options{})
	defer n.Close()
	n.pods(100, benchContainers/100, exited, padding(1300))
	endpoint, err := n.Listen("unix", path)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(endpoint)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// startServer runs the runtime in another process, to keep it off this heap.
func startServer(b *testing.B) (endpoint string) {
	cmd := exec.CommandContext(b.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), socketEnv+"="+filepath.Join(b.TempDir(), "cri.sock"))
	cmd.Stderr = os.Stderr
	if _, err := cmd.StdinPipe(); err != nil {
		b.Fatal(err)
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		b.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = cmd.Wait() }) // it is killed, which Wait reports
	line, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		b.Fatal(err)
	}
	return strings.TrimSpace(line)
}

// watchHeap samples the heap, garbage included. Its result stops it and returns
// the peak over the starting size, in bytes.
func watchHeap() (stop func() uint64) {
	sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	size := func() uint64 {
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	runtime.GC()
	runtime.GC() // the second empties gRPC's buffer pools
	base, done, result := size(), make(chan struct{}), make(chan uint64)
	go func() {
		for peak, tick := base, time.Tick(time.Millisecond); ; {
			select {
			case <-tick:
				peak = max(peak, size())
			case <-done:
				result <- max(peak, size()) - base
				return
			}
		}
	}()
	return func() uint64 {
		close(done)
		return <-result
	}
}

// BenchmarkHundredThousandContainers reads the same stream with both clients.
// The bar is a quarter of k8s.io/cri-client's peak heap, in no more time.
func BenchmarkHundredThousandContainers(b *testing.B) {
	endpoint := startServer(b)
	measure := func(b *testing.B, count func() (int, error)) {
		b.ReportAllocs()
		var peak uint64
		for b.Loop() {
			b.StopTimer()
			stop := watchHeap()
			b.StartTimer()
			got, err := count()
			peak = max(peak, stop())
			if got != benchContainers || err != nil {
				b.Fatalf("got %d containers and error %v", got, err)
			}
		}
		b.ReportMetric(float64(peak)/(1<<20), "peak-heap-MiB")
	}

	b.Run("criclient", func(b *testing.B) {
		client, err := criclient.New(endpoint, criclient.Options{})
		if err != nil {
			b.Fatal(err)
		}
		defer client.Close()
		measure(b, func() (count int, _ error) {
			for _, err := range client.Containers(b.Context(), nil) {
				if err != nil {
					return count, err
				}
				count++
			}
			return count, nil
		})
	})
	b.Run("cri-client", func(b *testing.B) {
		client, err := upstream.NewRemoteRuntimeServiceBuilder().WithEndpoint(endpoint).
			WithConnectionTimeout(2 * time.Minute).WithUseStreaming(true).WithTracerProvider(nil).Build(b.Context())
		if err != nil {
			b.Fatal(err)
		}
		defer client.Close(b.Context())
		measure(b, func() (int, error) {
			containers, err := client.ListContainers(b.Context(), nil)
			return len(containers), err
		})
	})
}

// BenchmarkOnePod lists one pod among 1,100, as an agent does after each event.
// It includes the fake runtime's share.
func BenchmarkOnePod(b *testing.B) {
	n := newNode(critest.Options{})
	defer n.Close()
	n.pods(1100, 2, running, nil)
	filter := &runtimeapi.ContainerFilter{LabelSelector: map[string]string{uidLabel: "pod-7"}}
	b.ReportAllocs()
	for b.Loop() {
		if got := n.containers(b.Context(), filter); len(got.ids) != 2 || got.err != nil {
			b.Fatal(got)
		}
	}
}
