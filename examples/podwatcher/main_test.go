package main

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/podwatch"
)

// screens gets each write, with runs of spaces made one.
type screens chan string

func (s screens) Write(p []byte) (int, error) {
	s <- strings.Join(strings.FieldsFunc(string(p), func(r rune) bool { return r == ' ' }), " ")
	return len(p), nil
}

func TestTableFollowsTheAgent(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	root, err := os.MkdirTemp("", "pw") // t.TempDir may be too long for a socket.
	must(err)
	defer os.RemoveAll(root)
	socket := podwatch.SocketPath(root)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	out := make(screens, 100)
	expect := func(rows string) {
		t.Helper()
		for last := ""; !strings.HasPrefix(last, "NAMESPACE NAME READY STATUS RESTARTS IP SOURCE\n"+rows); {
			select {
			case last = <-out:
			case <-ctx.Done():
				t.Fatalf("want the rows\n%s\nbut the last screen is\n%s", rows, last)
			}
		}
	}
	if err := watch(ctx, socket, out, "", true); err == nil || !strings.Contains(err.Error(), socket) {
		t.Errorf("with no agent, -once gives %v", err)
	}

	agent, err := podwatch.New(podwatch.Options{Socket: socket})
	must(err)
	must(agent.Put(&v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "1"},
		Spec: v1.PodSpec{
			InitContainers: []v1.Container{{Name: "setup"}, {Name: "proxy", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}},
			Containers:     []v1.Container{{Name: "main"}},
		},
	}))
	must(agent.Put(&v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "etcd", UID: "2", Annotations: map[string]string{nodekit.SourceAnnotation: "file"}},
		Status:     v1.PodStatus{Phase: v1.PodFailed, Reason: "two\nlines"},
	}))
	agentCtx, stopAgent := context.WithCancel(ctx)
	defer stopAgent()
	ended := make(chan error, 2)
	go func() { ended <- agent.Run(agentCtx) }()
	go func() { ended <- watch(ctx, socket, out, "", false) }()
	expect("kube-system etcd 0/0 two?lines 0 - file\nshop web 0/2 Pending 0 - api\n")

	must(agent.Forget("2"))
	must(agent.SetStatus("1", &v1.PodStatus{
		Phase: v1.PodRunning, PodIP: "10.0.0.2",
		InitContainerStatuses: []v1.ContainerStatus{{Name: "setup", Ready: true}, {Name: "proxy", Ready: true}},
		ContainerStatuses: []v1.ContainerStatus{
			{Name: "main", RestartCount: 3, State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}},
		},
	}))
	const crashing = "shop web 1/2 CrashLoopBackOff 3 10.0.0.2 api\n"
	expect(crashing)
	must(watch(ctx, socket, out, "", true))
	expect(crashing)

	stopAgent()
	expect(crashing + "Out of date, retrying: ")
	cancel()
	must(<-ended)
	must(<-ended)
}
