//go:build e2e

package growth

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"text/tabwriter"
	"time"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/internal/figure"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var (
	fewPods    = flag.Int("pods", 110, "how many pods the smaller node has; the larger has ten times as many")
	qps        = flag.Int("qps", 50, "the agent's kubeAPIQPS and eventRecordQPS; the default paces the start of a crowd")
	rounds     = flag.Int("rounds", 1, "how often both nodes are measured")
	startOnly  = flag.Bool("start-only", false, "measure only the start of the pods")
	profileDir = flag.String("profile", "", "absolute `directory` for the agent's profiles, which add to the figures")
)

const (
	// steadyTime is a multiple of every period of the agent's that is shorter.
	steadyTime = 30 * time.Second
	// extraPods are timed, one at a time. The pause between them refills the agent's allowance of requests.
	extraPods  = 41
	extraPause = 150 * time.Millisecond
)

// A measure is a row of the table.
type measure struct {
	name, unit string
	// bar is the most that it may grow with ten times the pods, or zero.
	bar float64
}

var (
	startCPU     = measure{"CPU to start all pods", "ms", 11}
	startTime    = measure{"  time until all are Ready", "s", 0}
	steadyCPU    = measure{"Steady CPU", "millicores", 11}
	liveHeap     = measure{"Live heap", "MiB", 11}
	podsHeap     = measure{"  less that of the empty node", "MiB", 11}
	startLatency = measure{"One more pod, create to Ready", "ms", 1.5}
	lifeCPU      = measure{"  CPU for its life, above steady", "ms", 0}

	rows = []measure{startCPU, startTime, steadyCPU, liveHeap, podsHeap, startLatency, lifeCPU}
)

type results map[measure]float64

// BenchmarkGrowth prints a table. It has a fixed amount of work, so run it with -benchtime 1x.
func BenchmarkGrowth(b *testing.B) {
	sizes := [2]int{*fewPods, 10 * *fewPods}
	measured := [2]figure.Series[measure]{{}, {}}
	for range *rounds {
		for i, size := range sizes {
			b.Run(fmt.Sprint("pods=", size), func(b *testing.B) {
				for b.Loop() {
					measured[i].Add(measureNode(b, size))
				}
				b.ReportMetric(0, "ns/op")
			})
		}
	}
	if few, many := measured[0], measured[1]; len(few) > 0 && len(many) > 0 {
		check.Must(b, printTable(sizes, few, many))
	}
}

// printTable shows the medians of the rounds, of the ratios too.
func printTable(sizes [2]int, few, many figure.Series[measure]) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 1, ' ', tabwriter.Debug)
	fmt.Fprintf(table, "\t Measure\t Unit\t %d pods\t %d pods\t Ratio\t Bar\t\n", sizes[0], sizes[1])
	for _, m := range rows {
		if len(few[m]) == 0 {
			continue
		}
		ratios := figure.Ratios(many[m], few[m])
		fmt.Fprintf(table, "\t %s\t %s\t %s\t %s\t %s\t %s\t\n", m.name, m.unit,
			figure.Cell("%.1f", few[m]), figure.Cell("%.1f", many[m]), figure.Cell("%.2f", ratios), figure.Bar("%g", m.bar, ratios))
	}
	return table.Flush()
}

func measureNode(b *testing.B, size int) results {
	n := newNode(b, testbed.NewCluster(b, testbed.ClusterOptions{}), func(c *kubeletconfig.KubeletConfiguration) {
		c.MaxPods, c.KubeAPIQPS, c.EventRecordQPS = int32(size)+1, new(int32(*qps)), new(int32(*qps))
	})
	agent := &gauge{node: n, client: n.HTTPClient(b, "admin", "system:masters"), size: size}
	defer agent.awaitProfile()
	r := results{}
	emptyHeap := agent.liveHeap()

	agent.profileCPU("start", time.Duration(size)*time.Second/20)
	began, before := time.Now(), agent.cpu()
	n.start(size)
	r[startTime] = time.Since(began).Seconds()
	agent.awaitLastEvent()
	r[startCPU] = milliseconds(agent.cpu() - before)
	if *startOnly {
		return r
	}

	r[liveHeap] = agent.liveHeap()
	r[podsHeap] = r[liveHeap] - emptyHeap
	if *profileDir != "" {
		check.Must(b, agent.saveProfile("heap", "heap"))
	}

	agent.profileCPU("steady", steadyTime-time.Second)
	before = agent.cpu()
	time.Sleep(steadyTime)
	r[steadyCPU] = milliseconds(agent.cpu()-before) / steadyTime.Seconds()

	agent.profileCPU("extra", extraPods*extraPause)
	var latencies, costs []time.Duration
	for range extraPods {
		began, before = time.Now(), agent.cpu()
		name := n.start(1)[0]
		latencies = append(latencies, time.Since(began))
		n.delete(name)
		time.Sleep(extraPause)
		steady := time.Duration(r[steadyCPU] / 1000 * float64(time.Since(began)))
		costs = append(costs, agent.cpu()-before-steady)
	}
	r[startLatency], r[lifeCPU] = milliseconds(figure.Median(latencies)), milliseconds(figure.Median(costs))
	return r
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
