//go:build e2e

package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// power is the guest's real logind, with a poweroff.target that only waits. When the test
// lets that finish, the machine is still up, and logind tells all that the shutdown is off.
type power struct {
	*testing.T
	// dir has the journal, to which pods, the driver and the target each add a line.
	dir string
}

func startLogind(t *testing.T) power {
	p := power{t, testbed.HostDir(t)}
	const standAlone = "[Unit]\nDefaultDependencies=no\n"
	for name, unit := range map[string]string{
		"systemd-logind.service": standAlone + "[Service]\nType=dbus\nBusName=org.freedesktop.login1\nExecStart=/usr/lib/systemd/systemd-logind\n",
		"poweroff.target":        standAlone + "Requires=going-down.service\nAfter=going-down.service\nStopWhenUnneeded=yes\n",
		"going-down.service": standAlone + "[Service]\nType=oneshot\nWorkingDirectory=" + p.dir +
			"\nExecStart=/bin/sh -c 'echo power off >>journal; until rm stay-up 2>/dev/null; do sleep 0.5; done'\n",
	} {
		testbed.WriteFile(t, filepath.Join("/run/systemd/system", name), unit)
	}
	testbed.GuestShell(t, "ln -sfn /run /var/run && systemctl daemon-reload && systemctl start systemd-logind")
	t.Cleanup(func() { testbed.GuestShell(t, "systemctl stop systemd-logind; rm -rf /etc/systemd/logind.conf.d") })
	return p
}

func (p power) logind(verb, args string) string {
	return testbed.GuestShell(p.T, "busctl "+verb+" org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager "+args)
}

func (p power) waitForLock() {
	testbed.Eventually(p, "the agent's lock", func(context.Context) error {
		if locks := p.logind("call", "ListInhibitors"); !strings.Contains(locks, `"shutdown" "kubelet"`) {
			return fmt.Errorf("the locks are %s", locks)
		}
		return nil
	})
}

func (p power) note(line string) {
	journal, err := os.OpenFile(filepath.Join(p.dir, "journal"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	if err == nil {
		_, err = fmt.Fprintln(journal, line)
	}
	if err = errors.Join(err, journal.Close()); err != nil {
		p.Error(err)
	}
}

// waitFor waits for a line of the journal, and returns all of them.
func (p power) waitFor(line string) (lines []string) {
	testbed.Eventually(p, line, func(context.Context) error {
		content, err := os.ReadFile(filepath.Join(p.dir, "journal"))
		if lines = strings.Split(strings.TrimSpace(string(content)), "\n"); !strings.Contains(string(content), line+"\n") {
			return errors.Join(err, fmt.Errorf("the journal has %q", lines))
		}
		return nil
	})
	return lines
}

func (p power) create(name string) { testbed.WriteFile(p, filepath.Join(p.dir, name), "") }

// pod notes its signal, and then exits once the test has created the file of its name.
func (p power) pod(name string) *v1.Pod {
	script := fmt.Sprintf(`cd /shared; trap 'echo %[1]s stops >>journal; until [ -e %[1]s ]; do sleep 0.5; done; exit 1' TERM
		echo %[1]s starts >>starts; sleep 86400 & wait`, name)
	pod := testbed.NewPod(name, testbed.Shell("main", script))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	pod.Spec.Containers[0].ReadinessProbe = &v1.Probe{PeriodSeconds: 600, TimeoutSeconds: 60, ProbeHandler: v1.ProbeHandler{
		Exec: &v1.ExecAction{Command: []string{"grep", name, "/shared/starts"}},
	}}
	testbed.MountHostDir(pod, "shared", p.dir)
	return pod
}

func wantTerminated(t *testing.T, pod *v1.Pod) {
	t.Helper()
	check.Equal(t, "the end of "+pod.Name,
		[]string{string(pod.Status.Phase), pod.Status.Reason, pod.Status.Message, testbed.Condition(pod, v1.DisruptionTarget).Reason},
		[]string{"Failed", "Terminated", "Pod was terminated in response to imminent node shutdown.", "TerminationByKubelet"})
}

// It is not parallel, because logind is the whole machine's.
func TestGracefulShutdown(t *testing.T) {
	power := startLogind(t)
	cluster := testbed.SharedCluster(t)
	node := cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.ShutdownGracePeriod.Duration, c.ShutdownGracePeriodCriticalPods.Duration = 10*time.Minute, 5*time.Minute
	}})
	power.waitForLock()
	check.Equal(t, "logind's delay", power.logind("get-property", "InhibitDelayMaxUSec"), "t 600000000")

	const driverName = "shutdown.nodekit.test"
	testbed.Create(t, cluster.Client.StorageV1().CSIDrivers(), &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: driverName}, Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)},
	})
	binddriver.Start(t, node, binddriver.Options{Name: driverName}).Intercept(func(_ context.Context, method string, _ proto.Message, proceed func() error) error {
		if method == "NodeUnstageVolume" {
			time.Sleep(2 * time.Second) // An agent that didn't wait would be seen to go on.
			defer power.note("unstaged")
		}
		return proceed()
	})
	binddriver.Claim(t, cluster, driverName, "data")
	web := node.CreatePod(t, binddriver.Mount(power.pod("web"), "data"))
	etcd := power.pod("etcd")
	etcd.Spec.PriorityClassName, etcd.Spec.Priority = "system-node-critical", new(int32(2_000_001_000))
	node.WriteManifest(t, etcd)
	web.WaitReady(t)
	mirror := node.MirrorPod(t, etcd)
	mirror.WaitReady(t)

	power.create("etcd")
	power.logind("call", "PowerOff b false")
	power.waitFor("web stops")
	node.Wait(t, "to say why it is not ready", func(n *v1.Node) bool {
		return !testbed.IsNodeReady(n) && strings.Contains(fmt.Sprint(n.Status.Conditions), "node is shutting down")
	})
	refused := node.CreatePod(t, testbed.NewPod("late", testbed.Idle("main"))).WaitPhase(t, v1.PodFailed).Status
	check.Equal(t, "the reason for a new pod", refused.Reason, "NodeShutdown")
	check.Contains(t, "its message", refused.Message, "Pod was rejected as the node is shutting down.")
	power.create("web")
	check.Equal(t, "the order", power.waitFor("power off"), []string{"web stops", "unstaged", "etcd stops", "power off"})

	testbed.DiffersFromKubelet(t, "the kubelet lets go before the statuses are written, and starts no static pod again")
	node.KillAgent(t)
	wantTerminated(t, web.Get(t))
	wantTerminated(t, mirror.Get(t))
	check.Must(t, errors.Join(os.Remove(filepath.Join(power.dir, "journal")), os.Remove(filepath.Join(power.dir, "etcd"))))

	// The next agent has priorities of its own, and finds the machine going down.
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.ShutdownGracePeriod.Duration, c.ShutdownGracePeriodCriticalPods.Duration = 0, 0
		c.ShutdownGracePeriodByPodPriority = []kubeletconfig.ShutdownGracePeriodByPodPriority{
			{Priority: 0, ShutdownGracePeriodSeconds: 200}, {Priority: 1000, ShutdownGracePeriodSeconds: 200}, {Priority: 2000, ShutdownGracePeriodSeconds: 200},
		}
	})
	node.StartAgent(t)
	check.Equal(t, "the reason after a restart", node.CreatePod(t, testbed.NewPod("later", testbed.Idle("main"))).WaitPhase(t, v1.PodFailed).Status.Reason, "NodeShutdown")
	check.Equal(t, "the starts", testbed.GuestShell(t, "echo $(sort "+power.dir+"/starts)"), "etcd starts web starts")

	power.create("stay-up")
	node.WaitReady(t)
	power.waitForLock()
	testbed.Eventually(t, "the static pod to run again, with a new mirror", func(ctx context.Context) error {
		pod, err := cluster.Client.CoreV1().Pods(mirror.Namespace).Get(ctx, mirror.Name, metav1.GetOptions{})
		if starts := testbed.GuestShell(t, "grep -c etcd "+power.dir+"/starts"); err != nil || !testbed.IsReady(pod) || starts != "2" {
			return errors.Join(err, fmt.Errorf("it has started %s times, and is %s", starts, pod.Status.Phase))
		}
		return nil
	})
	wantTerminated(t, web.Get(t))

	// Another's lock keeps the machine up while the agent is killed in the middle of a shutdown.
	testbed.Create(t, cluster.Client.SchedulingV1().PriorityClasses(), &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: "middle"}, Value: 1500})
	spec := power.pod("cache")
	spec.Spec.PriorityClassName = "middle"
	cache, batch := node.CreatePod(t, spec), node.CreatePod(t, power.pod("batch"))
	cache.WaitReady(t)
	batch.WaitReady(t)
	otherLock := node.StartDaemon(t, "lock", "systemd-inhibit", "--what=shutdown", "--mode=delay", "--who=other", "sleep", "86400")
	testbed.Eventually(t, "the other lock", func(context.Context) error {
		if !strings.Contains(power.logind("call", "ListInhibitors"), `"other"`) {
			return errors.New("it is not listed")
		}
		return nil
	})
	power.logind("call", "PowerOff b false")
	power.waitFor("batch stops")
	node.KillAgent(t)
	node.StartAgent(t)
	power.create("batch")
	power.create("cache")
	power.create("etcd")
	wantTerminated(t, batch.WaitPhase(t, v1.PodFailed))
	wantTerminated(t, cache.WaitPhase(t, v1.PodFailed))
	order := power.waitFor("etcd stops")
	check.Equal(t, "the end of the order", order[len(order)-2:], []string{"cache stops", "etcd stops"})
	otherLock.Kill(t)
	power.waitFor("power off")
	power.create("stay-up")
	node.WaitReady(t)
}
