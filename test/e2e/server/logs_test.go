//go:build e2e

package server

import (
	"bufio"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// waitLog waits until a container's log ends with suffix.
func waitLog(t *testing.T, node *testbed.Node, pod *testbed.Pod, container, suffix string) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("the log of %s to end with %q", container, suffix), func(ctx context.Context) error {
		log, err := node.Cluster.Client.CoreV1().Pods(pod.Namespace).GetLogs(pod.Name, &v1.PodLogOptions{Container: container}).DoRaw(ctx)
		if err == nil && !strings.HasSuffix(string(log), suffix) {
			err = fmt.Errorf("it ends with %q", log[max(len(log)-100, 0):])
		}
		return err
	})
}

func TestLogs(t *testing.T) {
	onEachRuntime(t, func(t *testing.T, version testbed.Containerd) {
		node := testbed.SharedNodeOn(t, version)
		again := testbed.Shell("again", "if [ -e /state/ran ]; then echo second; else touch /state/ran; echo first; exit 1; fi; "+testbed.IdleScript)
		again.VolumeMounts = []v1.VolumeMount{{Name: "state", MountPath: "/state"}}
		absent := testbed.Idle("absent")
		absent.Image, absent.ImagePullPolicy = "nodekit.test/absent:1", v1.PullNever
		spec := testbed.NewPod("logs", again, absent,
			// The pause puts the lines in different seconds, which is as fine as sinceTime goes.
			testbed.Shell("lines", "echo one; sleep 1.1; echo two >&2; sleep 0.2; echo three; "+testbed.IdleScript),
			testbed.Shell("long", "head -c 40000 /dev/zero | tr '\\0' x; echo; "+testbed.IdleScript))
		spec.Spec.InitContainers = []v1.Container{testbed.Shell("setup", "echo prepared")}
		spec.Spec.Volumes = []v1.Volume{{Name: "state", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
		pod := node.CreatePod(t, spec)
		logs := func(container string, flags ...string) string {
			return node.Cluster.Kubectl(t, append([]string{"logs", pod.Name, "-c", container}, flags...)...)
		}

		waitLog(t, node, pod, "lines", "three\n")
		check.Equal(t, "both streams", logs("lines"), "one\ntwo\nthree\n")
		check.Equal(t, "tail", logs("lines", "--tail=2"), "two\nthree\n")
		check.Equal(t, "limit", logs("lines", "--limit-bytes=5"), "one\nt")
		check.Equal(t, "since", logs("lines", "--since=1h"), "one\ntwo\nthree\n")
		var stamps []time.Time
		var texts []string
		for line := range strings.Lines(logs("lines", "--timestamps")) {
			stamp, text, _ := strings.Cut(line, " ")
			when, err := time.Parse(time.RFC3339Nano, stamp)
			check.Must(t, err)
			stamps, texts = append(stamps, when), append(texts, text)
		}
		check.Equal(t, "lines with timestamps", texts, []string{"one\n", "two\n", "three\n"})
		// A loaded runtime may have stamped the first line late.
		since := stamps[1].Truncate(time.Second)
		first := slices.IndexFunc(stamps, func(stamp time.Time) bool { return !stamp.Before(since) })
		check.Equal(t, "since a time", logs("lines", "--since-time="+since.Format(time.RFC3339)), strings.Join(texts[first:], ""))

		check.Equal(t, "an init container", logs("setup"), "prepared\n")
		waitLog(t, node, pod, "long", "\n")
		check.Equal(t, "a line of several records", logs("long"), strings.Repeat("x", 40000)+"\n")
		waitLog(t, node, pod, "again", "second\n")
		check.Equal(t, "previous", logs("again", "--previous"), "first\n")

		_, err := node.Cluster.TryKubectl(t, "", "logs", pod.Name, "-c", "lines", "--previous")
		failsWith(t, err, `previous terminated container "lines" in pod "logs" not found`)
		pod.WaitContainer(t, "absent", "without its image", func(s v1.ContainerStatus) bool {
			return s.State.Waiting != nil && s.State.Waiting.Reason == "ErrImageNeverPull"
		})
		_, err = node.Cluster.TryKubectl(t, "", "logs", pod.Name, "-c", "absent")
		failsWith(t, err, `container "absent" in pod "logs" is waiting to start: ErrImageNeverPull`)
	})
}

// follow runs kubectl logs --follow, and returns its output and what waits for its end.
func follow(t *testing.T, node *testbed.Node, pod *testbed.Pod) (*bufio.Reader, func() error) {
	t.Helper()
	cmd := kubectl(t, pod, node.Cluster, true, "logs", "--follow", pod.Name)
	stdout, err := cmd.StdoutPipe()
	check.Must(t, err)
	check.Must(t, cmd.Start())
	limit := time.AfterFunc(testbed.Patience, func() { _ = cmd.Process.Kill() })
	t.Cleanup(func() { limit.Stop() })
	return bufio.NewReader(stdout), cmd.Wait
}

func expectLine(t *testing.T, from *bufio.Reader, want string) {
	t.Helper()
	if line, err := from.ReadString('\n'); line != want+"\n" {
		t.Fatalf("got line %.80q, %v; want %.80q", line, err, want)
	}
}

func TestFollowEndsWithTheContainer(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	spec := testbed.NewPod("follow", testbed.Shell("main", "echo early; until [ -e /tmp/go ]; do sleep 0.1; done; sleep 1; echo late"))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	output, wait := follow(t, node, pod)
	expectLine(t, output, "early")
	// The container may end before the command's exit is reported.
	_, _ = node.Cluster.TryKubectl(t, "", "exec", pod.Name, "--", "touch", "/tmp/go")
	expectLine(t, output, "late")
	check.Must(t, wait())
	pod.WaitPhase(t, v1.PodSucceeded)
	check.Equal(t, "the log of a finished pod", pod.Logs(t, "main"), "early\nlate\n")
}

func TestRotationAndLinks(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.ContainerLogMaxSize, c.ContainerLogMaxFiles = "1Ki", new(int32(3))
		c.ContainerLogMonitorInterval = &metav1.Duration{Duration: 3 * time.Second}
	}})
	pod := node.CreatePod(t, testbed.NewPod("chatty", testbed.Shell("main", "echo ready; "+testbed.IdleScript)))
	_, id, _ := strings.Cut(testbed.ContainerStatus(pod.WaitReady(t), "main").ContainerID, "://")
	podDir := filepath.Join(node.PodLogsDir, fmt.Sprintf("%s_%s_%s", pod.Namespace, pod.Name, pod.UID))
	live := filepath.Join(podDir, "main", "0.log")
	link := fmt.Sprintf("/var/log/containers/%s_%s_main-%s.log", pod.Name, pod.Namespace, id)
	target, err := os.Readlink(link)
	check.Must(t, err)
	check.Equal(t, "the link's target", target, live)

	output, _ := follow(t, node, pod)
	expectLine(t, output, "ready")
	line := func(round int) string { return strings.Repeat(fmt.Sprint(round), 2000) }
	for round := range 3 {
		pod.Exec(t, "main", "echo "+line(round)+" >/proc/1/fd/1")
		if !testbed.IsKubelet() || round == 0 { // whose follower may miss a rotation
			expectLine(t, output, line(round))
		}
		testbed.Eventually(t, "a rotation", func(context.Context) error {
			old, _ := filepath.Glob(live + ".*[0-9]")
			for _, path := range old {
				content, _ := os.ReadFile(path)
				if info, err := os.Stat(live); err == nil && info.Size() == 0 && strings.Contains(string(content), line(round)) {
					return nil
				}
			}
			return fmt.Errorf("there are %q", old)
		})
	}

	var old []string
	testbed.Eventually(t, "one compressed and one plain file beside the live one", func(context.Context) error {
		if old, _ = filepath.Glob(live + ".*"); len(old) != 2 || !strings.HasSuffix(old[0], ".gz") {
			return fmt.Errorf("there are %q", old)
		}
		return nil
	})
	_, err = time.Parse("20060102-150405", strings.TrimPrefix(old[1], live+"."))
	check.Must(t, err)
	file, err := os.Open(old[0])
	check.Must(t, err)
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	check.Must(t, err)
	content, err := io.ReadAll(unzipped)
	check.Must(t, err)
	if !strings.HasSuffix(string(content), " stdout F "+line(1)+"\n") {
		t.Errorf("%s has %.80q, want the second round", old[0], content)
	}

	pod.Delete(t)
	pod.WaitGone(t)
	testbed.DiffersFromKubelet(t, "the kubelet leaves logs and links to a collection that runs once a minute")
	testbed.Eventually(t, "the logs and their link to go", func(context.Context) error {
		for _, path := range []string{podDir, link} {
			if _, err := os.Lstat(path); err == nil {
				return errors.New(path + " remains")
			}
		}
		return nil
	})
}
