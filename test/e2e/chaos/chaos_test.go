//go:build e2e

// Package chaos tests that faults around the agent cost no workload.
package chaos

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

var (
	faultCount = flag.Int("faults", 21, "how many faults to inject, at least")
	overlap    = flag.Int("overlap", 3, "how many faults may be under way at once")
	guest      = flag.Bool("guest", false, "run in an emulated machine, whose clock can be set")
	seed       = flag.Uint64("seed", 1, "what chooses the faults, their timing and the pods")
)

const (
	rootSize = 16 << 20
	// runtimeTimeout is short enough for calls to a frozen runtime to be given up.
	runtimeTimeout = 4 * time.Second
)

func TestMain(m *testing.M) {
	if !testbed.InGuest() { // The guest gets its arguments later.
		flag.Parse()
	}
	if *guest || testbed.InGuest() {
		testbed.MainInGuest(m)
	}
	testbed.Main(m)
}

// world is a node, its pods, and the test that upsets them.
type world struct {
	*testing.T
	// faultDice is apart, so that a seed gives the same faults however the pods fare.
	dice, faultDice *rand.Rand
	node            *testbed.Node
	plugin          *plugin
	storage         *storage
	devices         devices
	proxy           *proxy
	// clockOffset is how far the clock is from the true time.
	clockOffset time.Duration
	scraper     *http.Client
	journal     string // a directory in which each container marks each of its runs

	// settledRuns has how often each container had run when its pod last settled.
	settledRuns map[string]int

	made          int
	live, deleted []*testbed.Pod
	// longestLag is how long a status has differed from the runtime, with no fault under way.
	longestLag time.Duration
}

func TestChaos(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet flaps readiness as it starts, and stops at a damaged state file")
	var cluster *testbed.Cluster
	if testbed.InGuest() {
		cluster = testbed.SharedCluster(t)
	} else {
		cluster = testbed.NewCluster(t, testbed.ClusterOptions{})
	}
	proxy := new(proxy)
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Proxy: proxy.wrap, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicy, c.KubeReserved = "static", map[string]string{"cpu": "100m"}
		if !testbed.InGuest() { // There, any call may take that long.
			c.RuntimeRequestTimeout.Duration = runtimeTimeout
		}
	}})
	check.Must(t, os.MkdirAll(node.RootDir, 0o750))
	check.Must(t, syscall.Mount("tmpfs", node.RootDir, "tmpfs", 0, fmt.Sprint("size=", rootSize)))
	node.StartAgent(t)
	node.WaitReady(t)
	w := &world{T: t, node: node, proxy: proxy, plugin: startPlugin(t, node), journal: testbed.HostDir(t), settledRuns: map[string]int{}}
	w.dice, w.faultDice = rand.New(rand.NewPCG(*seed, 0)), rand.New(rand.NewPCG(*seed, 1))
	w.scraper = node.HTTPClient(t, "admin", "system:masters")
	w.startStorage()
	w.startDevicePlugin()
	zeroplugin.WaitOffered(t, node, deviceCount, deviceCount)

	// Whatever the agent starts on first use belongs to its size at rest.
	w.createOneOfEach()
	w.settle()
	atRest := w.deleteAll()

	w.createOneOfEach()
	var settling []time.Duration
	injected := 0
	playDeck := func(deck []fault) {
		for w.faultDice.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] }); len(deck) > 0 && !t.Failed(); {
			count := min(1+w.faultDice.IntN(*overlap), len(deck))
			w.churn()
			injected += w.upset(deck[:count])
			deck = deck[count:]
			settling = append(settling, w.settle())
			w.checkHistories()
			w.checkDevices()
		}
	}
	// Dealing from a deck brings every fault up even in a short run. The agent outlives
	// the last deck, or its end would hide what the other faults make it leak.
	sparing := slices.DeleteFunc(possibleFaults(), func(f fault) bool { return f.name == agentKilled })
	for injected+len(sparing) < *faultCount && !t.Failed() {
		playDeck(possibleFaults())
	}
	playDeck(sparing)
	slices.Sort(settling)
	t.Logf("%d faults in %d rounds, %d pods; after a round's last fault, statuses matched the runtime within %v, and all pods settled in %v (median), %v at most",
		injected, len(settling), w.made, w.longestLag.Round(time.Millisecond),
		settling[len(settling)/2].Round(time.Millisecond), slices.Max(settling).Round(time.Millisecond))
	w.createOneOfEach()
	w.settle()
	w.deleteAll()
	w.waitBackTo(atRest)
}

func (w *world) pause(limit time.Duration) {
	time.Sleep(time.Duration(w.faultDice.Int64N(int64(limit))))
}

// upset lets the chosen faults overlap, and returns how many it injected. Half the time,
// the first is aimed at the moment when a container starts.
func (w *world) upset(chosen []fault) int {
	aimed := w.faultDice.IntN(2) == 0
	if aimed {
		w.create(payment)
		w.awaitFirstMark(w.live[len(w.live)-1])
	} else {
		w.pause(400 * time.Millisecond)
	}
	var names, victims []string
	for _, f := range faults {
		isChosen := slices.ContainsFunc(chosen, func(c fault) bool { return c.name == f.name })
		if isChosen && !slices.Contains(victims, f.victim) {
			defer f.begin(w)()
			names = append(names, f.name)
			victims = append(victims, f.victim)
			w.pause(400 * time.Millisecond)
		}
	}
	w.Log(time.Now().Format(time.TimeOnly), strings.Join(names, ", "), "; aimed:", aimed)
	w.pause(time.Second)
	return len(names)
}

// The kinds of pod, which begin their names.
const (
	job      = "job"     // It is run again if it fails.
	payment  = "payment" // It must never run twice.
	server   = "server"  // with a sidecar, probes and volumes; it gets resized
	claimant = "claimant"
	stateful = "stateful" // with a CSI volume
	equipped = "equipped" // with a device
	pinned   = "pinned"   // with an exclusive CPU
)

func (w *world) createOneOfEach() {
	for _, kind := range []string{job, payment, server, claimant, stateful, equipped, pinned} {
		w.create(kind)
	}
}

func (w *world) create(kind string) {
	ofKind := func(pod *testbed.Pod) bool { return strings.HasPrefix(pod.Name, kind) }
	if kind == pinned && (slices.ContainsFunc(w.live, ofKind) || slices.ContainsFunc(w.deleted, ofKind)) {
		return // The host may have only one CPU to give.
	}
	w.made++
	spec := testbed.NewPod(fmt.Sprint(kind, "-", w.made), testbed.Idle("main"))
	main := &spec.Spec.Containers[0]
	switch kind {
	case job:
		*main = testbed.Shell("main", "sleep 0.3")
		spec.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	case payment:
		*main = testbed.Shell("main", "sleep 0.3")
		spec.Spec.InitContainers = []v1.Container{testbed.Shell("init", "true")}
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
	case server:
		*main = testbed.Sized(testbed.WebServer("main"), "memory=8Mi", "memory=64Mi")
		main.ReadinessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("http")}}}
		main.LivenessProbe = &v1.Probe{PeriodSeconds: 2, TimeoutSeconds: 60, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}}
		main.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data", SubPath: "part"}}
		spec.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
		spec.Spec.InitContainers = []v1.Container{testbed.Sidecar(testbed.Idle("sidecar"))}
	case stateful:
		w.useDisk(spec)
	case equipped:
		useDevice(spec)
	case pinned:
		*main = testbed.Sized(*main, "", "cpu=1,memory=64Mi")
	}
	w.leaveMarks(spec)
	if kind == claimant {
		w.live = append(w.live, createWithClaim(w.T, w.node, spec))
		return
	}
	w.live = append(w.live, w.node.CreatePod(w, spec))
}

// churn sets changes going, and does not wait for them.
func (w *world) churn() {
	// A long run reuses addresses, and the old owner's ARP entry would stall probes for 11 s.
	_, err := w.node.Command("ip", "neighbour", "flush", "dev", "cni0")
	check.Must(w.T, err)
	for _, pod := range w.live {
		if strings.HasPrefix(pod.Name, server) && pod.Get(w).Status.Phase == v1.PodRunning && w.dice.IntN(2) == 0 {
			limit := fmt.Sprintf("memory=%dMi", 48+16*w.dice.IntN(3))
			pod.Update(w, func(pod *v1.Pod) { pod.Spec.Containers[0] = testbed.Sized(pod.Spec.Containers[0], "memory=8Mi", limit) }, "resize")
		}
	}
	for len(w.live) > 4 {
		w.delete(w.dice.IntN(len(w.live)))
	}
	for range 2 {
		w.create([]string{job, payment, server, server, claimant, stateful, stateful, equipped, equipped, pinned}[w.dice.IntN(10)])
	}
}

func (w *world) delete(i int) {
	w.live[i].Delete(w)
	w.deleted = append(w.deleted, w.live[i])
	w.live = slices.Delete(w.live, i, i+1)
}
