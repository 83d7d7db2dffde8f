package podwatch_test

import (
	"context"
	"io/fs"
	"iter"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"github.com/nodekit/nodekit/internal/podstore"
	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// dial returns a plain generated client, whose calls wait for the socket.
func dial(t testing.TB, socket string) podsapi.PodsClient {
	conn, err := grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: time.Millisecond, MaxDelay: time.Millisecond}, MinConnectTimeout: time.Minute}))
	check.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	return podsapi.NewPodsClient(conn)
}

func describeWire(t *testing.T, label string, encoded []byte) string {
	event := podwatch.Event{Type: podwatch.EventType(label)}
	if encoded != nil {
		event.Pod = &v1.Pod{}
		check.Must(t, event.Pod.Unmarshal(encoded))
	}
	return describe(event)
}

func TestGeneratedClient(t *testing.T) {
	store, socket, ctx := podstore.New(api), newSocket(t), patient(t)
	store.Put(api, newPod("b", 1))
	store.Put(api, newPod("a", 1))
	start(t, podwatch.Options{Store: store, Socket: socket})
	client := dial(t, socket)

	_, listErr := client.ListPods(ctx, &podsapi.ListPodsRequest{})
	_, getErr := client.GetPod(ctx, &podsapi.GetPodRequest{PodUID: "a"})
	stream, err := client.WatchPods(ctx, &podsapi.WatchPodsRequest{})
	check.Must(t, err)
	_, watchErr := stream.Recv()
	for _, err := range []error{listErr, getErr, watchErr} {
		check.Equal(t, "code before the sync", status.Code(err), codes.FailedPrecondition)
	}

	store.MarkSynced(api)
	stream, err = client.WatchPods(ctx, &podsapi.WatchPodsRequest{})
	check.Must(t, err)
	expect := func(want ...string) {
		t.Helper()
		for _, want := range want {
			event, err := stream.Recv()
			check.Must(t, err)
			check.Equal(t, "event", describeWire(t, event.GetType().String(), event.GetPod()), want)
		}
	}
	expect("ADDED a 0/1", "ADDED b 0/1", synced)
	store.SetStatus("b", observed(1))
	expect("MODIFIED b 1/1")

	list, err := client.ListPods(ctx, &podsapi.ListPodsRequest{})
	check.Must(t, err)
	got, err := client.GetPod(ctx, &podsapi.GetPodRequest{PodUID: "b"})
	check.Must(t, err)
	var read []string
	for _, encoded := range append(list.GetPods(), got.GetPod()) {
		read = append(read, describeWire(t, "read", encoded))
	}
	check.Equal(t, "the list, then b", read, []string{"read a 0/1", "read b 1/1", "read b 1/1"})

	store.Forget("b")
	expect("DELETED b 1/1")
	_, err = client.GetPod(ctx, &podsapi.GetPodRequest{PodUID: "b"})
	check.Equal(t, "code for an unknown UID", status.Code(err), codes.NotFound)

	refusals := make(chan error, 1000)
	for range cap(refusals) {
		go func() {
			_, err := client.ListPods(ctx, &podsapi.ListPodsRequest{})
			refusals <- err
		}()
	}
	limited := false
	for range cap(refusals) {
		limited = status.Code(<-refusals) == codes.ResourceExhausted || limited
	}
	check.Equal(t, "a flood of reads is limited", limited, true)
	store.Forget("a")
	expect("DELETED a 0/1")
}

func TestSocketIsPrivateAndHasOneServer(t *testing.T) {
	socket := newSocket(t)
	_, stop := start(t, podwatch.Options{Socket: socket})
	client := dial(t, socket)
	_, err := client.ListPods(patient(t), &podsapi.ListPodsRequest{})
	check.Must(t, err)
	for path, want := range map[string]fs.FileMode{socket: fs.ModeSocket | 0o600, filepath.Dir(socket): fs.ModeDir | 0o700} {
		info, err := os.Stat(path)
		check.Must(t, err)
		check.Equal(t, "mode of "+path, info.Mode(), want)
	}

	second, err := podwatch.New(podwatch.Options{Socket: socket})
	check.Must(t, err)
	if err := second.Run(patient(t)); err == nil || !strings.Contains(err.Error(), "another program") {
		t.Errorf("a second server gives %v", err)
	}
	stop()
	_, err = os.Stat(socket)
	check.Equal(t, "the socket is removed", os.IsNotExist(err), true)
}

// follow returns a function that requires Follow's next events. A run of errors is one "error".
func follow(t *testing.T, socket string) (expect func(...string)) {
	next, stop := iter.Pull2(podwatch.Follow(patient(t), socket))
	t.Cleanup(stop)
	failing := false
	return func(want ...string) {
		t.Helper()
		var got []string
		for len(got) < len(want) {
			event, err, ok := next()
			switch {
			case !ok:
				t.Fatalf("Follow ended after %q", got)
			case err == nil:
				got = append(got, describe(event))
			case !failing:
				got = append(got, "error")
			}
			failing = err != nil
		}
		check.Equal(t, "events", got, want)
	}
}

func TestFollowReconcilesWhatItMissed(t *testing.T) {
	store, socket := podstore.New(), newSocket(t)
	store.Put(api, newPod("changed", 1))
	store.Put(api, newPod("gone", 1))
	store.Put(api, newPod("same", 1))
	expect := follow(t, socket)
	expect("error")
	_, stop := start(t, podwatch.Options{Store: store, Socket: socket})
	expect("ADDED changed 0/1", "ADDED gone 0/1", "ADDED same 0/1", synced)

	stop()
	expect("error")
	store.Put(api, newPod("changed", 2))
	store.Forget("gone")
	store.Put(api, newPod("new", 1))
	start(t, podwatch.Options{Store: store, Socket: socket})
	expect("MODIFIED changed 0/2", "ADDED new 0/1", "DELETED gone 0/1", synced)
	store.Forget("same")
	expect("DELETED same 0/1")
}

// scripted is another agent's server.
type scripted struct {
	podsapi.UnimplementedPodsServer
	events []*podsapi.WatchPodsEvent
}

func (s scripted) WatchPods(_ *podsapi.WatchPodsRequest, stream grpc.ServerStreamingServer[podsapi.WatchPodsEvent]) error {
	for _, event := range s.events {
		if err := stream.Send(event); err != nil {
			return err
		}
	}
	<-stream.Context().Done()
	return nil
}

func TestFollowSkipsUnknownTypesAndRepeats(t *testing.T) {
	socket := newSocket(t)
	check.Must(t, os.Mkdir(filepath.Dir(socket), 0o700))
	listener, err := net.Listen("unix", socket)
	check.Must(t, err)
	a, err := newPod("a", 1).Marshal()
	check.Must(t, err)
	garbage := []byte{0xff}
	server := grpc.NewServer()
	podsapi.RegisterPodsServer(server, scripted{events: []*podsapi.WatchPodsEvent{
		{Type: 99, Pod: garbage},
		{Type: podsapi.EventType_UNSPECIFIED, Pod: a},
		{Type: podsapi.EventType_DELETED, Pod: a},
		{Type: podsapi.EventType_MODIFIED, Pod: a},
		{Type: podsapi.EventType_INITIAL_SYNC_COMPLETE},
		{Type: podsapi.EventType_ADDED, Pod: a},
		{Type: podsapi.EventType_ADDED, Pod: garbage},
	}})
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	defer server.Stop()
	follow(t, socket)("ADDED a 0/1", synced, "error")
}
