//go:build e2e

// Package scenario is the test of OOM events that runs both on the host and in the guest.
// Every kill in it is at the limit of one of the node's own cgroups.
package scenario

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/oom"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	// hog looks for the end of a line.
	hog = "tail /dev/zero"
	// liar names itself like the kernel's mark of a machine that has run out.
	liar = "(printf ,global_oom, >/proc/self/comm; x=x; while :; do x=$x$x; done)"
	// stormSize is more kills than the kernel's log describes in five seconds.
	stormSize = 25
)

// Run takes a node through every kind of kill. It restarts the agent with other settings.
func Run(t *testing.T, node *testbed.Node) {
	testbed.DiffersFromKubelet(t, "the kubelet has no event about a pod's OOM kill")
	instant := create(t, node, "instant", "exec "+hog, "memory=24Mi")
	lying := create(t, node, "lying", liar, "memory=24Mi")
	capped := create(t, node, "capped", onSignal(hog), "")
	unseen := create(t, node, "unseen", onSignal(hog), "memory=24Mi")

	restore := limit(t, node.PodCgroup(capped.WaitReady(t)))
	capped.signal(t)
	named := instant.waitKills(t, 1, `"tail"`, "at the container's limit")
	named += lying.waitKills(t, 1, `",global_oom,"`, "at the container's limit")
	named += capped.waitKills(t, 1, `"tail"`, "at the pod's limit")
	restore()
	if named == 0 {
		t.Error("no event names its process")
	}

	unseen.WaitReady(t)
	node.KillAgent(t)
	unseen.signal(t)
	testbed.Eventually(t, "a kill while there is no agent", func(context.Context) error { return unseen.hasKill() })
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.SingleProcessOOMKill = new(true)
		c.EvictionHard = map[string]string{"memory.available": "0%"}
	})
	node.StartAgent(t)
	unseen.waitKills(t, 1)

	crowded := create(t, node, "crowded", onSignal(hog), "")
	stormy := create(t, node, "stormy", onSignal(fmt.Sprintf("for i in `seq %d`; do %s; done", stormSize, hog)), "memory=16Mi")
	withoutLog := watchWithoutLog(t, node, crowded.WaitReady(t), stormy.WaitReady(t))

	restore = limit(t, node.QOSCgroup(v1.PodQOSGuaranteed))
	crowded.signal(t)
	crowded.waitKills(t, 1, `"tail"`, "at the limit that the node's pods share")
	restore()
	withoutLog.waitKills(t, 1)

	stormy.signal(t)
	stormy.waitKills(t, stormSize)
	withoutLog.waitKills(t, 1+stormSize)
	if status := testbed.ContainerStatus(stormy.Get(t), "main"); status.State.Running == nil {
		t.Errorf("the container did not outlive its children: %+v", status.State)
	}

	// By now, any repeat would have come.
	for _, p := range []*pod{instant, lying, capped, unseen, crowded} {
		if events := p.oomEvents(t); len(events) != 1 || events[0].Count != 1 {
			t.Errorf("%s has the events %v, want one", p, events)
		}
	}
	if events := SystemOOMs(t, node); len(events) > 0 {
		t.Errorf("the Node has the events %q", events)
	}
}

// SystemOOMs returns the messages of the Node's events of that reason.
func SystemOOMs(t *testing.T, node *testbed.Node) (messages []string) {
	selector := "reason=SystemOOM,involvedObject.name=" + node.Name
	list, err := node.Cluster.Client.CoreV1().Events("").List(t.Context(), metav1.ListOptions{FieldSelector: selector})
	check.Must(t, err)
	for _, e := range list.Items {
		messages = append(messages, e.Message)
	}
	return messages
}

type pod struct {
	*testbed.Pod
	node *testbed.Node
	// The cgroups are known once it has been signalled.
	cgroup, containerCgroup testbed.Cgroup
}

func create(t *testing.T, node *testbed.Node, name, script, limits string) *pod {
	spec := testbed.NewPod(name, testbed.Sized(testbed.Shell("main", script), "", limits))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	return &pod{Pod: node.CreatePod(t, spec), node: node}
}

func onSignal(script string) string { return "trap '" + script + "' WINCH; " + testbed.IdleScript }

// signal starts the script of onSignal.
func (p *pod) signal(t *testing.T) {
	object := p.Get(t)
	p.cgroup, p.containerCgroup = p.node.PodCgroup(object), p.node.ContainerCgroup(object, "main")
	var pids []string
	testbed.Eventually(t, "the shell to set its trap", func(context.Context) error {
		content, err := os.ReadFile(filepath.Join(filepath.Dir(p.containerCgroup.File("memory.stat")), "cgroup.procs"))
		if pids = strings.Fields(string(content)); len(pids) < 2 {
			return errors.Join(err, errors.New("it has no child yet"))
		}
		return nil
	})
	for _, text := range pids {
		pid, err := strconv.Atoi(text)
		check.Must(t, err)
		if err := syscall.Kill(pid, syscall.SIGWINCH); !errors.Is(err, syscall.ESRCH) {
			check.Must(t, err)
		}
	}
}

// hasKill asks the kernel.
func (p *pod) hasKill() error {
	file := p.containerCgroup.File("memory.oom_control")
	if testbed.IsCgroupV2() {
		file = p.cgroup.File("memory.events")
	}
	content, err := os.ReadFile(file)
	if err == nil && strings.Contains(string(content), "oom_kill 0") {
		return errors.New("there is none")
	}
	return err
}

// limit leaves a cgroup 24 MiB to grow.
func limit(t *testing.T, cgroup testbed.Cgroup) (restore func()) {
	limitFile, usageFile := "memory.limit_in_bytes", "memory.usage_in_bytes"
	if testbed.IsCgroupV2() {
		limitFile, usageFile = "memory.max", "memory.current"
	}
	before := cgroup.Read(t, limitFile)
	usage, err := strconv.Atoi(cgroup.Read(t, usageFile))
	check.Must(t, err)
	check.Must(t, os.WriteFile(cgroup.File(limitFile), fmt.Append(nil, usage+24<<20), 0))
	return func() { _ = os.WriteFile(cgroup.File(limitFile), []byte(before), 0) } // It goes when its pod ends.
}

func (p *pod) oomEvents(t *testing.T) (events []v1.Event) {
	for _, e := range p.Events(t) {
		if e.Reason == "ProcessOOMKilled" {
			events = append(events, e)
		}
	}
	return events
}

var several = regexp.MustCompile(`(\d+) processes of`)

func killsIn(message string) int {
	match := several.FindStringSubmatch(message)
	if match == nil {
		return 1
	}
	kills, _ := strconv.Atoi(match[1])
	return kills
}

// waitKills waits for events about so many kills. It returns how many name their process,
// which depends on the machine's other kills, and checks that those have the given parts.
func (p *pod) waitKills(t *testing.T, want int, parts ...string) (named int) {
	t.Helper()
	var events []v1.Event
	var kills int
	testbed.Eventually(t, fmt.Sprint("events about ", p), func(context.Context) error {
		events, kills = p.oomEvents(t), 0
		for _, e := range events {
			kills += killsIn(e.Message)
		}
		if kills < want {
			return fmt.Errorf("they tell of %d kills, not %d", kills, want)
		}
		return nil
	})
	// On cgroup v2, the first containers' other processes go with the victim.
	if kills > want && (want > 1 || !testbed.IsCgroupV2()) {
		t.Errorf("the events about %s tell of %d kills, want %d", p, kills, want)
	}
	for _, e := range events {
		t.Logf("%s: %s", p, e.Message)
		hasName := strings.Contains(e.Message, "(pid ")
		// With systemd, nothing else may tell which container a kill was in.
		if hasName || !testbed.IsCgroupV2() {
			check.Equal(t, "the subject", e.InvolvedObject.FieldPath, "spec.containers{main}")
		}
		if !hasName {
			continue
		}
		named++
		for _, part := range parts {
			check.Contains(t, "the event", e.Message, part)
		}
	}
	return named
}

// loneWatcher is the package on its own, beside the agent.
type loneWatcher struct {
	events <-chan string
	kills  int
}

// watchWithoutLog tells a watcher of the pods once, so that only their cgroups can wake it.
func watchWithoutLog(t *testing.T, node *testbed.Node, objects ...*v1.Pod) *loneWatcher {
	pods, recorder, root := store.New(nodekit.SourceAPI), record.NewFakeRecorder(100), t.TempDir()
	for _, object := range objects {
		pods.Put(nodekit.SourceAPI, object)
		pods.SetStatus(object.UID, &object.Status)
	}
	pods.MarkSynced(nodekit.SourceAPI)
	watcher, err := oom.New(node.Name, pods, recorder, oom.Options{
		CgroupOfPod: func(pod *v1.Pod) string { return string(node.PodCgroup(pod)) },
		RootDir:     root,
		NoKernelLog: true,
	})
	check.Must(t, err)
	done := make(chan error, 1)
	go func() { done <- watcher.Run(t.Context()) }()
	t.Cleanup(func() { check.Must(t, <-done) })
	testbed.Eventually(t, "the watcher to know its pods", func(context.Context) error {
		_, err := os.Stat(filepath.Join(root, "nodekit", "oom.json"))
		return err
	})
	return &loneWatcher{events: recorder.Events}
}

func (w *loneWatcher) waitKills(t *testing.T, want int) {
	t.Helper()
	testbed.Eventually(t, "the events of a watcher without the kernel's log", func(context.Context) error {
		for len(w.events) > 0 {
			w.kills += killsIn(<-w.events)
		}
		if w.kills != want {
			return fmt.Errorf("they tell of %d kills, not %d", w.kills, want)
		}
		return nil
	})
}
