//go:build e2e

package contention

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/e2e/contention/scenario"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// BenchmarkPingPong has two pods on one CPU pass a byte back and forth, which is the
// worst case: every switch is between neighbours. An operation is a round trip, and so
// two switches. The slowdown is "on" against "off". "hooks" has the kernel time the
// programs, which costs something itself.
func BenchmarkPingPong(b *testing.B) {
	node := newBareNode(b)
	b.Run("off", func(b *testing.B) { pingPong(b, node) })
	b.Run("on", func(b *testing.B) {
		node.monitor(b, "ping", "pong")
		pingPong(b, node)
	})
	b.Run("hooks", func(b *testing.B) {
		node.monitor(b, "ping", "pong")
		timing, err := ebpf.EnableStats(unix.BPF_STATS_RUN_TIME)
		check.Must(b, err)
		defer timing.Close()
		pingPong(b, node)

		var nanoseconds, runs, slowest float64
		counts := scenario.Descriptors(b, os.Getpid(), "run_cnt")
		for i, time := range scenario.Descriptors(b, os.Getpid(), "run_time_ns") {
			nanoseconds, runs = nanoseconds+float64(time), runs+float64(counts[i])
			if counts[i] >= uint64(b.N) {
				slowest = max(slowest, float64(time)/float64(counts[i]))
			}
		}
		b.ReportMetric(nanoseconds/runs, "ns/hook")
		b.ReportMetric(slowest, "ns/slowest-hook")
	})
}

func pingPong(b *testing.B, node bareNode) {
	var players [2]*exec.Cmd
	for i := range players {
		players[i] = exec.Command("taskset", "-c", "0", "dd", "bs=1", fmt.Sprint("count=", b.N))
	}
	var serve *os.File
	for i := range players {
		from, to, err := os.Pipe()
		check.Must(b, err)
		defer from.Close()
		defer to.Close()
		players[i].Stdout, players[1-i].Stdin, serve = to, from, to
	}
	startIn(b, node.cgroup(b, "ping", ""), players[0])
	startIn(b, node.cgroup(b, "pong", ""), players[1])

	b.ResetTimer()
	_, err := serve.Write([]byte{0})
	check.Must(b, err)
	for _, player := range players {
		check.Must(b, player.Wait())
	}
	b.StopTimer()
}
