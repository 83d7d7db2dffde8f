// Bench is "make bench": it gives the stock kubelet and the reference agent the same
// work in turn, does that work as bare CRI calls too, and prints one table. Run it as
// root from the top of the repository, with nothing else running.
package main

import (
	"flag"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nodekit/nodekit/test/testbed"
)

var (
	repeats    = flag.Int("repeats", 100, "how often a single pod is timed; a job is timed a third as often, a pod with a device a fifth and one with a volume a tenth")
	crowdSize  = flag.Int("pods", 110, "how many pods start at once")
	steadyTime = flag.Duration("steady", time.Minute, "how long their steady state is measured; with 0, it is not")
	rounds     = flag.Int("rounds", 1, "how often all is measured; the table has the medians, of the ratios too")
	agentOnly  = flag.Bool("agent-only", false, "measure neither the kubelet nor the floor")
	rival      = flag.String("rival", "", "absolute path of a `program`, such as an older agent, to take the kubelet's place and column")
	parts      = flag.String("parts", "pods,cold,crowd,scrapes,volumes,devices", "what to measure")
	scraped    = flag.String("paths", "/metrics,/metrics/cadvisor,/metrics/probes,/metrics/resource,/metrics/slis", "what Prometheus scrapes")
	profileDir = flag.String("profile", "", "absolute `directory` for the agent's log and profiles, which cost it some speed")
)

func main() {
	flag.Parse()
	testbed.Main(bench{})
}

// A measure is a row of the table.
type measure struct {
	name, unit string
	// bar is the most that the agent may need, as a share of what the kubelet does.
	bar float64
}

var (
	createToReady          = measure{"Create to Ready", "ms", 0.21}
	createToReadyP99       = measure{"  p99", "ms", 0}
	deleteToGone           = measure{"Delete to gone", "ms", 0.24}
	deleteToGoneP99        = measure{"  p99 ", "ms", 0}
	initsAndJob            = measure{"Three init containers and a job", "ms", 0.16}
	exitToStatus           = measure{"Exit to published status", "ms", 0}
	requestsPerPod         = measure{"API requests in a pod's life", "", 0}
	crowdToReady           = measure{"All pods at once, to the last Ready", "ms", 0.68}
	crowdMedian            = measure{"  to the median Ready", "ms", 0.42}
	coldStart              = measure{"Cold start, with three images to pull", "ms", 0.58}
	crowdCPU               = measure{"  the agent's CPU", "ms", 0}
	crowdRuntimeCPU        = measure{"  containerd's CPU", "ms", 0}
	crowdClusterCPU        = measure{"  the API server's and etcd's", "ms", 0}
	crowdOtherCPU          = measure{"  the rest: runc, shims, CNI and the kernel", "ms", 0}
	steadyCPU              = measure{"Steady CPU, all pods probed", "millicores", 0.08}
	steadyRuntimeCPU       = measure{"  containerd's", "millicores", 1.05}
	steadyRSS              = measure{"RSS then", "MiB", 0.50}
	steadyAnonymous        = measure{"  without its program's pages", "MiB", 0}
	restartToReady         = measure{"Agent restart to a new pod Ready, then", "ms", 0}
	scrapedCPU             = measure{"Steady CPU, probed and scraped", "millicores", 0.15}
	scrapedRuntimeCPU      = measure{"  containerd's, meanwhile", "millicores", 1.05}
	scrapedRSS             = measure{"  RSS", "MiB", 0.52}
	scrapedAnonymous       = measure{"    without its program's pages", "MiB", 0}
	scrapedSeries          = measure{"  series", "", 0}
	idleCPU                = measure{"Idle CPU", "millicores", 0}
	idleRSS                = measure{"Idle RSS", "MiB", 0}
	idleAnonymous          = measure{"  without its program's pages ", "MiB", 0}
	volumeCreateToReady    = measure{"Create to Ready, with a volume to attach", "ms", 0.15}
	volumeDeleteToDetached = measure{"Delete to detached", "ms", 0.25}
	idleVolumesCPU         = measure{"CPU with 100 idle volumes", "millicores", 0}
	idleVolumesCalls       = measure{"  calls to their driver, besides stats", "", 0}
	deviceCreateToReady    = measure{"Create to Ready, with a device", "ms", 0}
	deviceCost             = measure{"  as a share of that without, in turns", "%", 0}
	stolenCPU              = measure{"Noise: CPU kept back by the hypervisor", "millicores", 0}

	rows = []measure{
		createToReady, createToReadyP99, deleteToGone, deleteToGoneP99, initsAndJob, exitToStatus, requestsPerPod,
		coldStart, crowdToReady, crowdMedian, crowdCPU, crowdRuntimeCPU, crowdClusterCPU, crowdOtherCPU,
		steadyCPU, steadyRuntimeCPU, steadyRSS, steadyAnonymous, restartToReady, idleCPU, idleRSS, idleAnonymous,
		scrapedCPU, scrapedRuntimeCPU, scrapedRSS, scrapedAnonymous, scrapedSeries,
		volumeCreateToReady, volumeDeleteToDetached, idleVolumesCPU, idleVolumesCalls, deviceCreateToReady, deviceCost,
		stolenCPU,
	}
)

type results map[measure]float64

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// settle lets a container's shell set its trap, and the last step's echoes die down. Its
// length varies, so that the next step meets every phase of an agent's ticks.
func settle() { time.Sleep(shortestPause + time.Duration(dice.Int64N(int64(time.Second)))) }

const shortestPause = 200 * time.Millisecond

// settleInTurn is settle for a tick so long that a few random pauses would miss most of its
// phases. The pauses of turns 0 to turns-1 are spread evenly over it.
func settleInTurn(turn, turns int, tick time.Duration) {
	share := tick / time.Duration(turns)
	time.Sleep(shortestPause + time.Duration(turn)*share + share/2)
}

// nodeStatusTick is how often a kubelet writes volumesInUse.
const nodeStatusTick = 10 * time.Second

var dice = rand.New(rand.NewPCG(1, 1))

func jobRepeats() int { return *repeats/3 + 1 }

func tenthOfRepeats() int { return *repeats/10 + 1 }

// percentile is by nearest rank.
func percentile(p int, samples []time.Duration) float64 {
	return milliseconds(slices.Sorted(slices.Values(samples))[(p*len(samples)+99)/100-1])
}

type bench struct{}

func (bench) Run() int {
	floor, kubelet, agent := series{}, series{}, series{}
	for round := range *rounds {
		for _, part := range allParts {
			if !slices.Contains(strings.Split(*parts, ","), part.name) {
				continue
			}
			var entries []entry
			if !*agentOnly && part.floor != nil {
				entries = append(entries, entry{"bare CRI calls", floor, part.floor})
			}
			if !*agentOnly {
				entries = append(entries, entry{"the kubelet", kubelet, part.with(contender{start: startKubelet})})
			}
			entries = append(entries, entry{"nodeagent", agent, part.with(contender{(*testbed.Node).StartAgent, *profileDir})})
			if round%2 == 1 {
				slices.Reverse(entries) // Over the rounds, going first or last favours nobody.
			}
			takeTurns(part, entries)
		}
	}
	if printTable(os.Stdout, floor, kubelet, agent) != nil {
		return 1
	}
	return 0
}

// A part is measured on a node of its own.
type part struct {
	name string
	// headline is shown as each contender finishes.
	headline measure
	measure  func(*run, contender) results
	// floor is nil if there is none.
	floor func(*run) results
}

var allParts = []part{
	{"pods", createToReady, measureSingles, measureSinglesFloor},
	{"cold", coldStart, measureCold, measureColdFloor},
	{"crowd", crowdToReady, measureCrowd, measureCrowdFloor},
	{"scrapes", scrapedCPU, measureScrapes, nil},
	{"volumes", volumeCreateToReady, measureVolumes, nil},
	{"devices", deviceCreateToReady, measureDevices, nil},
}

// A contender is the kubelet or the agent.
type contender struct {
	start func(*testbed.Node, testbed.TB)
	// profileDir is empty if no profiles are wanted.
	profileDir string
}

func startKubelet(node *testbed.Node, t testbed.TB) {
	if *rival == "" {
		node.StartKubelet(t)
		return
	}
	node.StartAgentBinary(t, *rival)
}

func (p part) with(agent contender) func(*run) results {
	return func(t *run) results { return p.measure(t, agent) }
}
