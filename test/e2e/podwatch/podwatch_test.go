//go:build e2e

// Package podwatch tests the Pods API of a running agent.
package podwatch

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const tooOld = "the kubelet has the Pods API only from 1.36"

// socket is spelt out, as a client that knows nothing of nodekit would have it.
func socket(node *testbed.Node) string { return node.RootDir + "/pods-api/pods-api.sock" }

// connect returns a plain generated client, once the agent answers it.
func connect(t *testing.T, node *testbed.Node) podsapi.PodsClient {
	conn, err := grpc.NewClient("unix://"+socket(node), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	client := podsapi.NewPodsClient(conn)
	testbed.Eventually(t, "the Pods API", func(ctx context.Context) error {
		_, err := client.ListPods(ctx, &podsapi.ListPodsRequest{})
		return err
	})
	return client
}

func decode(t *testing.T, encoded []byte) *v1.Pod {
	pod := &v1.Pod{}
	check.Must(t, pod.Unmarshal(encoded))
	return pod
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*testbed.Patience)
	t.Cleanup(cancel)
	return ctx
}

// stream reads a watch, and keeps the initials of the events that it has read.
type stream struct {
	watch grpc.ServerStreamingClient[podsapi.WatchPodsEvent]
	types string
}

func watch(t *testing.T, client podsapi.PodsClient) *stream {
	w, err := client.WatchPods(patient(t), &podsapi.WatchPodsRequest{})
	check.Must(t, err)
	return &stream{watch: w}
}

// until reads up to an event of the given type whose pod satisfies holds, if that is not nil.
func (s *stream) until(t *testing.T, want podsapi.EventType, holds func(*v1.Pod) bool) *v1.Pod {
	t.Helper()
	for {
		event, err := s.watch.Recv()
		if err != nil {
			t.Fatalf("waiting for %v after %s: %v", want, s.types, err)
		}
		s.types += event.GetType().String()[:1]
		if pod := decode(t, event.GetPod()); event.GetType() == want && (holds == nil || holds(pod)) {
			return pod
		}
	}
}

func (s *stream) expect(t *testing.T, pattern string) {
	t.Helper()
	if !regexp.MustCompile("^" + pattern + "$").MatchString(s.types) {
		t.Errorf("the events are %s, want %s", s.types, pattern)
	}
}

func TestGeneratedClientSeesAPodsWholeLife(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, tooOld)
	node := testbed.SharedNode(t)
	client := connect(t, node)
	info, err := os.Stat(socket(node))
	check.Must(t, err)
	if owner := info.Sys().(*syscall.Stat_t).Uid; info.Mode() != fs.ModeSocket|0o600 || owner != 0 {
		t.Errorf("the socket is %v and belongs to user %d", info.Mode(), owner)
	}

	events := watch(t, client)
	events.until(t, podsapi.EventType_INITIAL_SYNC_COMPLETE, nil)
	pod := node.CreatePod(t, testbed.NewPod("watched", testbed.Shell("main", `trap 'exit 7' TERM; touch /tmp/up; sleep 3600 & wait`)))
	events.until(t, podsapi.EventType_MODIFIED, testbed.IsReady)
	pod.WaitReady(t)
	pod.Exec(t, "main", "until [ -e /tmp/up ]; do sleep 0.1; done")
	got, err := client.GetPod(t.Context(), &podsapi.GetPodRequest{PodUID: string(pod.UID)})
	check.Must(t, err)
	if local := decode(t, got.GetPod()); local.Name != "watched" || local.Status.PodIP != pod.Get(t).Status.PodIP {
		t.Errorf("GetPod gives %s as %s", local.Name, testbed.Summary(local))
	}

	pod.Update(t, func(p *v1.Pod) { p.Spec.ActiveDeadlineSeconds = new(int64(3600)) })
	events.until(t, podsapi.EventType_MODIFIED, func(p *v1.Pod) bool {
		if !testbed.IsReady(p) {
			t.Errorf("at generation %d the status stepped back to %s", p.Generation, testbed.Summary(p))
		}
		return p.Spec.ActiveDeadlineSeconds != nil && p.Status.ObservedGeneration == p.Generation
	})

	pod.DeleteWithGrace(t, 3600)
	last := events.until(t, podsapi.EventType_DELETED, nil)
	if exit := testbed.ContainerStatus(last, "main").State.Terminated; last.Status.Phase != v1.PodFailed || exit == nil || exit.ExitCode != 7 {
		t.Errorf("DELETED shows %s, not the final status", testbed.Summary(last))
	}
	events.expect(t, "IAM+D")
	if _, err := client.GetPod(t.Context(), &podsapi.GetPodRequest{PodUID: string(pod.UID)}); status.Code(err) != codes.NotFound {
		t.Errorf("GetPod of a deleted pod gives %v", err)
	}
}

func TestStaticPodLivesTwiceOnAStandaloneNode(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, tooOld)
	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{})
	events := watch(t, connect(t, node))
	events.until(t, podsapi.EventType_INITIAL_SYNC_COMPLETE, nil)

	manifest := testbed.NewPod("static", testbed.Idle("main"))
	node.WriteManifest(t, manifest)
	first := events.until(t, podsapi.EventType_MODIFIED, testbed.IsReady)
	if source := first.Annotations["kubernetes.io/config.source"]; first.Name != "static-"+node.Name || source != "file" {
		t.Errorf("the pod is %s, from %q", first.Name, source)
	}
	node.RemoveManifest(t, "static")
	events.until(t, podsapi.EventType_DELETED, nil)
	node.WriteManifest(t, manifest)
	second := events.until(t, podsapi.EventType_MODIFIED, testbed.IsReady)
	if second.UID != first.UID || testbed.ContainerStatus(second, "main").ContainerID == testbed.ContainerStatus(first, "main").ContainerID {
		t.Errorf("want the same UID with a new container, got\n%v\nafter\n%v", second, first)
	}
	events.expect(t, "IAM+DAM+")
}

func TestWhileTheAPIServerIsDown(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, tooOld)
	podwatcher := filepath.Join(t.TempDir(), "podwatcher")
	if out, err := exec.Command("go", "build", "-o", podwatcher, "../../../examples/podwatcher").CombinedOutput(); err != nil {
		t.Fatalf("building podwatcher: %v\n%s", err, out)
	}
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	main := testbed.Idle("main")
	main.ReadinessProbe = &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"ls", "/host/well"}}},
		PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1,
	}
	main.VolumeMounts = []v1.VolumeMount{{Name: "host", MountPath: "/host"}}
	spec, dir := testbed.NewPod("web", main), t.TempDir()
	spec.Spec.Volumes = []v1.Volume{{Name: "host", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: dir}}}}
	web := node.CreatePod(t, spec)
	web.WaitPhase(t, v1.PodRunning)
	client := connect(t, node)
	events := watch(t, client)

	cluster.StopAPIServer(t)
	check.Must(t, os.WriteFile(filepath.Join(dir, "well"), nil, 0o644))
	events.until(t, podsapi.EventType_MODIFIED, testbed.IsReady)
	node.WriteManifest(t, testbed.NewPod("static", testbed.Idle("main")))
	static := events.until(t, podsapi.EventType_MODIFIED, func(p *v1.Pod) bool { return p.UID != web.UID && testbed.IsReady(p) })

	list, err := client.ListPods(t.Context(), &podsapi.ListPodsRequest{})
	check.Must(t, err)
	var uids []string
	for _, encoded := range list.GetPods() {
		uids = append(uids, string(decode(t, encoded).UID))
	}
	if want := slices.Sorted(slices.Values([]string{string(web.UID), string(static.UID)})); !slices.Equal(uids, want) {
		t.Errorf("ListPods gives %v, want %v", uids, want)
	}
	table, err := exec.Command(podwatcher, "-once", "-socket", socket(node)).CombinedOutput()
	check.Must(t, err)
	for _, row := range []string{`web +1/1 +Running +0 +\S+ +api`, `static-\S+ +1/1 +Running +0 +\S+ +file`} {
		if !regexp.MustCompile(row).Match(table) {
			t.Errorf("podwatcher's table lacks %s:\n%s", row, table)
		}
	}

	// A new agent can't know the API server's pods, and a list without them would say that they are gone.
	var seen []string
	syncs, refused := 0, false
	for event, err := range podwatch.Follow(patient(t), socket(node)) {
		switch {
		case status.Code(err) == codes.FailedPrecondition && !refused:
			refused = true
			cluster.StartAPIServer(t)
		case event.Type == podwatch.Synced:
			if syncs++; syncs == 1 {
				node.KillAgent(t)
				node.RemoveManifest(t, "static")
				node.StartAgent(t)
			}
		case event.Type == podwatch.Added || event.Type == podwatch.Deleted:
			seen = append(seen, fmt.Sprint(event.Type, " ", event.Pod.Name))
		}
		if syncs == 2 && len(seen) > 2 {
			break
		}
	}
	slices.Sort(seen)
	if want := []string{"ADDED " + static.Name, "ADDED web", "DELETED " + static.Name}; !slices.Equal(seen, want) || !refused {
		t.Errorf("across the restart, Follow gave %q and was refused: %t; want %q and true", seen, refused, want)
	}
}
