//go:build e2e

// Package processagent tests examples/processagent against a real API server, with a
// node's credentials and without root.
package processagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/users/program"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// The programs go in the bed's own /run, where any user can reach them.
const agent, busybox = "/run/processagent", "/run/busybox"

var installed sync.Once

// node is a processagent of the test's own.
type node struct {
	*testbed.Cluster
	name, home string
	stop       func()
}

func newNode(t *testing.T) *node {
	t.Helper()
	installed.Do(func() {
		program.Output(t, "go", "build", "-o", agent, "../../../examples/processagent")
		program.Output(t, "cp", "../../../.tools/bin/busybox", busybox)
		program.Output(t, "chmod", "755", agent, busybox)
	})
	n := &node{Cluster: testbed.SharedCluster(t)}
	n.name = n.Namespace(t)
	n.home = program.Home(t, n.ConfigFor(t, "system:node:"+n.name, "system:nodes"))
	n.start(t)
	program.WaitReady(t, n.Cluster, n.name)
	return n
}

func (n *node) start(t *testing.T, flags ...string) {
	n.stop = program.Start(t, n.home, append([]string{agent, "-kubeconfig=kubeconfig", "-dir=.", "-name=" + n.name}, flags...)...)
}

func (n *node) run(t *testing.T, pod *v1.Pod) *testbed.Pod {
	t.Helper()
	pod.Spec.NodeName = n.name
	return n.CreatePod(t, pod)
}

// path is that of a file in the pod's directory, where its processes run.
func (n *node) path(pod *testbed.Pod, file string) string {
	return filepath.Join(n.home, "processes", string(pod.UID), file)
}

// line waits for a process of the pod to write a line to the file.
func (n *node) line(t *testing.T, pod *testbed.Pod, file string) (line string) {
	t.Helper()
	testbed.Eventually(t, "a line in "+file, func(context.Context) error {
		content, err := os.ReadFile(n.path(pod, file))
		var whole bool
		if line, _, whole = strings.Cut(string(content), "\n"); err == nil && !whole {
			return fmt.Errorf("it holds %q", content)
		}
		return err
	})
	return line
}

func waitAbsent(t *testing.T, path string) {
	t.Helper()
	testbed.Eventually(t, path+" to go", func(context.Context) error {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			return errors.Join(errors.New("it is there"), err)
		}
		return nil
	})
}

// parent writes its child's process ID to the file "child", and its own to "pid".
const parent = `sleep 3600 & echo $! >child; echo $$$$ >pid; wait`

func TestReadinessFollowsAnHTTPProbe(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	web := v1.Container{Name: "web", Image: "none", Command: []string{busybox, "httpd", "-f", "-p", "127.0.0.1:8080"}}
	web.ReadinessProbe = &v1.Probe{PeriodSeconds: 1, FailureThreshold: 1, TimeoutSeconds: 30, ProbeHandler: v1.ProbeHandler{
		HTTPGet: &v1.HTTPGetAction{Path: "/ready", Port: intstr.FromInt(8080)},
	}}
	pod := n.run(t, testbed.NewPod("web", web))
	pod.WaitEvent(t, "Unhealthy")
	if running := pod.WaitPhase(t, v1.PodRunning); testbed.IsReady(running) || running.Status.PodIP != "127.0.0.1" {
		t.Errorf("want the pod unready at 127.0.0.1, but it is %s at %q", testbed.Summary(running), running.Status.PodIP)
	}

	check.Must(t, os.WriteFile(n.path(pod, "ready"), nil, 0o644))
	check.Must(t, os.Chown(n.path(pod, "ready"), program.User, program.User))
	pod.WaitReady(t)
	check.Must(t, os.Remove(n.path(pod, "ready")))
	pod.Wait(t, "unready again", func(p *v1.Pod) bool { return !testbed.IsReady(p) })
}

func TestFailedLivenessProbeRestartsTheProcess(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	main := testbed.Shell("main", "rm -f sick; "+parent)
	main.LivenessProbe = &v1.Probe{PeriodSeconds: 1, FailureThreshold: 2, TimeoutSeconds: 30, ProbeHandler: v1.ProbeHandler{
		Exec: &v1.ExecAction{Command: []string{"test", "!", "-e", "sick"}},
	}}
	pod := n.run(t, testbed.NewPod("flaky", main))
	first := n.line(t, pod, "pid")

	check.Must(t, os.WriteFile(n.path(pod, "sick"), nil, 0o644))
	restarted := pod.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount > 0 && s.Ready })
	if last := restarted.LastTerminationState.Terminated; last == nil || last.ExitCode != 143 || last.Reason != "Error" {
		t.Errorf("the last state is %v, want an Error by SIGTERM", last)
	}
	waitAbsent(t, "/proc/"+first)
}

func TestJobRunsAsTheAgentsUser(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	testbed.Create(t, n.Client.CoreV1().Secrets(n.Namespace(t)),
		&v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "words"}, StringData: map[string]string{"WORD": "sesame"}})
	main := testbed.Shell("main", `echo "$(cat prepared) $(WORD) $WORD $(id -u)"`)
	main.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "words"}}}}
	spec := testbed.NewPod("job", main)
	spec.Spec.InitContainers = []v1.Container{testbed.Shell("prepare", "echo open >prepared")}
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	pod := n.run(t, spec)

	end := testbed.ContainerStatus(pod.WaitPhase(t, v1.PodSucceeded), "main").State.Terminated
	check.Equal(t, "the reason", end.Reason, "Completed")
	check.Equal(t, "the log", n.line(t, pod, "main.log"), "open sesame sesame "+strconv.Itoa(program.User))
}

// These are the commands of docs/building.md.
func TestKubectlRun(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Kubectl(t, "run", "hello", "--image=none", "--restart=Never", `--overrides={"spec": {"nodeName": "`+n.name+`"}}`, "--command", "--", "echo", "hello")
	n.Kubectl(t, "wait", "pod/hello", "--for=jsonpath={.status.phase}=Succeeded", "--timeout="+testbed.Patience.String())
	check.Equal(t, "the log", program.Output(t, "sh", "-c", `cat "$0"/processes/*/hello.log`, n.home), "hello\n")
}

func TestLogsExecAndProjectedFiles(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.stop()
	listener := testbed.Listen(t)
	address := netip.MustParseAddrPort(listener.Addr().String())
	check.Must(t, listener.Close())
	cert, key := testbed.ServingPair(t, address.Addr().String())
	for file, content := range map[string][]byte{"ca.crt": n.Config.CAData, "tls.crt": cert, "tls.key": key} {
		testbed.WriteFile(t, filepath.Join(n.home, file), string(content))
	}
	n.start(t, "-client-ca=ca.crt", "-tls-cert=tls.crt", "-tls-key=tls.key", "-ip="+address.Addr().String(), fmt.Sprint("-port=", address.Port()))

	spec := testbed.NewPod("talker", testbed.Shell("main", `cat "$VOLUME_INFO/name"; echo; `+parent))
	spec.Spec.Volumes = []v1.Volume{{Name: "info", VolumeSource: v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{
		Items: []v1.DownwardAPIVolumeFile{{Path: "name", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.name"}}},
	}}}}
	spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "info", MountPath: "/info"}}
	pod := n.run(t, spec)
	pod.WaitReady(t)
	pid := n.line(t, pod, "pid")
	testbed.Eventually(t, "the Node to show its port", func(context.Context) error {
		_, err := n.TryKubectl(t, "", "logs", "talker")
		return err
	})
	check.Equal(t, "the log", n.Kubectl(t, "logs", "talker"), "talker\n")
	check.Equal(t, "a command's output", n.Kubectl(t, "exec", "talker", "--", "cat", "pid"), pid+"\n")
	_, err := n.TryKubectl(t, "", "exec", "talker", "--", "sh", "-c", "exit 3")
	check.Contains(t, "a command's failure", fmt.Sprint(err), "exit code 3")
}

func TestPodsThatCannotRunFail(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	for want, edit := range map[string]func(*v1.PodSpec, *v1.Container){
		"no-such-program":     func(_ *v1.PodSpec, c *v1.Container) { c.Command = []string{"no-such-program"} },
		"command is required": func(_ *v1.PodSpec, c *v1.Container) { c.Command = nil },
		"limits":              func(_ *v1.PodSpec, c *v1.Container) { c.Resources = testbed.Resources("", "cpu=1") },
		"securityContext": func(s *v1.PodSpec, _ *v1.Container) {
			s.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(0))}
		},
	} {
		spec := testbed.NewPod("", testbed.Shell("main", "true"))
		spec.GenerateName, spec.Spec.RestartPolicy = "doomed-", v1.RestartPolicyNever
		edit(&spec.Spec, &spec.Spec.Containers[0])
		check.Contains(t, "the status", n.run(t, spec).WaitPhase(t, v1.PodFailed).Status.String(), want)
	}
}

func TestDeletionKillsEvenAStubbornProcess(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	pod := n.run(t, testbed.NewPod("stubborn", testbed.Shell("main", "trap '' TERM; "+parent)))
	pid, child := n.line(t, pod, "pid"), n.line(t, pod, "child")

	pod.Delete(t)
	if end := testbed.ContainerStatus(pod.WaitGone(t), "main").State.Terminated; end == nil || end.ExitCode != 137 {
		t.Errorf("the last state is %v, want an end by SIGKILL", end)
	}
	for _, path := range []string{"/proc/" + pid, "/proc/" + child, n.path(pod, "")} {
		waitAbsent(t, path)
	}
}

func TestPodsAPIShowsAPodsLife(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	pod := n.run(t, testbed.NewPod("watched", testbed.Idle("main")))
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	var sawReady bool
	for event, err := range podwatch.Follow(ctx, podwatch.SocketPath(n.home)) {
		switch {
		case err != nil || event.Pod == nil || event.Pod.UID != pod.UID:
		case event.Type == podwatch.Deleted:
			if phase := event.Pod.Status.Phase; !sawReady || phase != v1.PodSucceeded && phase != v1.PodFailed {
				t.Errorf("the pod went as %s; seen Ready: %t", phase, sawReady)
			}
			return
		case !sawReady && testbed.IsReady(event.Pod):
			sawReady = true
			pod.Delete(t)
		}
	}
	t.Errorf("the pod never went; seen Ready: %t", sawReady)
}

func TestProcessesEndWithTheAgentAndComeBackWithIt(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	kept := n.run(t, testbed.NewPod("kept", testbed.Shell("main", parent)))
	dropped := n.run(t, testbed.NewPod("dropped", testbed.Idle("main")))
	kept.WaitReady(t)
	dropped.WaitReady(t)
	child := n.line(t, kept, "child")

	n.stop()
	waitAbsent(t, "/proc/"+child)
	dropped.DeleteWithGrace(t, 0)
	n.start(t)
	kept.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.Ready })
	waitAbsent(t, n.path(dropped, ""))
}

func TestDirectoryInOtherUseIsRefused(t *testing.T) {
	t.Parallel()
	running, project := newNode(t).home, t.TempDir()
	check.Must(t, os.MkdirAll(filepath.Join(project, "pods", "manifests"), 0o755))
	for dir, want := range map[string]string{running: "another agent is running", project: `"manifests", which is no pod's`} {
		out, err := exec.CommandContext(t.Context(), agent, "-kubeconfig="+filepath.Join(running, "kubeconfig"), "-dir="+dir).CombinedOutput()
		check.Contains(t, fmt.Sprint("the output before ", err), string(out), want)
	}
}
