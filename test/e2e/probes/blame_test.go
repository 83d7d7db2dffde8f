//go:build e2e

package probes

import (
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func wantNeverKilled(t *testing.T, pod *testbed.Pod) {
	t.Helper()
	if got := pod.Get(t); restarted(testbed.ContainerStatus(got, "main")) || hasEvent(t, pod, "main", "Killing", "") {
		t.Errorf("%s was killed: %s", pod, testbed.Summary(got))
	}
}

func TestContainerGetsItsWholeAllowanceToStart(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet's first attempt comes at a random time in the first period")
	const allowance = (2 + 2*5) * time.Second
	for kind, assign := range map[string]func(*v1.Container, *v1.Probe){
		"liveness": func(c *v1.Container, p *v1.Probe) { c.LivenessProbe = p },
		"startup":  func(c *v1.Container, p *v1.Probe) { c.StartupProbe = p },
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			main := testbed.Idle("main")
			assign(&main, &v1.Probe{InitialDelaySeconds: 2, FailureThreshold: 2, PeriodSeconds: 5, ProbeHandler: v1.ProbeHandler{
				TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(80)},
			}})
			pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("deaf", main))
			first := pod.WaitContainer(t, "main", "restarted", restarted).LastTerminationState.Terminated
			if lived := first.FinishedAt.Sub(first.StartedAt.Time); lived < allowance {
				t.Errorf("it was killed after %v, want %v or more", lived, allowance)
			}
		})
	}
}

func TestFrozenRuntimeOrAgentIsNoVerdict(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	b, main := newBoard(t, "alive"), testbed.Idle("main")
	main.LivenessProbe = flagProbe("alive", 2)
	main.LivenessProbe.TimeoutSeconds = 3
	pod := node.CreatePod(t, b.mount(testbed.NewPod("healthy", main)))
	b.waitAttempts(t, 2)

	const outage = 12 * time.Second // Long enough for both attempts to time out.
	node.Runtime.Freeze(t)
	time.Sleep(outage)
	node.Runtime.Thaw(t)
	b.waitAttempts(t, 3)
	node.FreezeAgent(t)
	time.Sleep(outage)
	node.ThawAgent(t)
	b.waitAttempts(t, 3)
	wantNeverKilled(t, pod)
}

// The runtime's own work to start a command is throttled with the container.
func TestTimeToStartACommandIsNotItsOwn(t *testing.T) {
	t.Parallel()
	b := newBoard(t)
	main := testbed.Sized(testbed.Shell("main", "for i in 1 2 3; do (while :; do :; done) & done; "+testbed.IdleScript), "", "cpu=100m")
	main.LivenessProbe = &v1.Probe{PeriodSeconds: 1, FailureThreshold: 3, ProbeHandler: shell("echo alive >>/board/attempts")}
	pod := testbed.SharedNode(t).CreatePod(t, b.mount(testbed.NewPod("busy", main)))
	b.waitAttempts(t, 10)
	wantNeverKilled(t, pod)
}

func TestStatusCodeDecidesWhileTheBodyStreams(t *testing.T) {
	t.Parallel()
	b, listener := newBoard(t), testbed.Listen(t)
	var requests atomic.Int32
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) == 5 {
			testbed.WriteFile(t, b.path("attempts"), "enough")
		}
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})}
	go func() { _ = server.Serve(listener) }()
	address, main := listener.Addr().(*net.TCPAddr), testbed.Idle("main")
	main.LivenessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 3, FailureThreshold: 2, ProbeHandler: v1.ProbeHandler{
		HTTPGet: &v1.HTTPGetAction{Host: address.IP.String(), Port: intstr.FromInt(address.Port)},
	}}
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("streaming", main))
	b.waitWords(t, "attempts", 1)
	wantNeverKilled(t, pod)
}

// kubernetes#106682
func TestCommandThatCannotRunIsAFailure(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet takes it for an error, which never counts")
	for _, release := range []testbed.Containerd{testbed.Containerd2, testbed.Containerd16} {
		var pods []*testbed.Pod
		for name, command := range map[string]string{"absent": "no-such-program", "path": "/no/such/program", "data": "/etc/image"} {
			main := testbed.Idle("main")
			main.LivenessProbe = probe(v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{command}}}, 1)
			pods = append(pods, testbed.SharedNodeOn(t, release).CreatePod(t, testbed.NewPod(name+"-"+string(release), main)))
		}
		for _, pod := range pods {
			pod.WaitContainer(t, "main", "restarted", restarted)
		}
	}
}

func TestExecProbeTimeoutCanBeSwitchedOff(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet still has the runtime kill the command, and only ignores that")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.FeatureGates["ExecProbeTimeout"] = false
	}})
	main := testbed.Idle("main")
	main.ReadinessProbe = &v1.Probe{TimeoutSeconds: 1, ProbeHandler: shell("sleep 2")}
	pod := node.CreatePod(t, testbed.NewPod("slow", main))
	pod.WaitReady(t)
	check.Equal(t, "an Unhealthy event", hasEvent(t, pod, "main", "Unhealthy", ""), false)
}
