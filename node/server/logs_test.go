package server_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

type logFunc func(ctx context.Context, id nodekit.ContainerID, opts *v1.PodLogOptions, w io.Writer) error

func (f logFunc) ReadLog(ctx context.Context, id nodekit.ContainerID, opts *v1.PodLogOptions, w io.Writer) error {
	return f(ctx, id, opts, w)
}

func TestWhoseLogIsRead(t *testing.T) {
	r := newRig(t)
	r.options.Logs = logFunc(func(_ context.Context, id nodekit.ContainerID, _ *v1.PodLogOptions, w io.Writer) error {
		if id.ID == "collected" {
			return fs.ErrNotExist
		}
		_, err := fmt.Fprint(w, "log of ", id.ID)
		return err
	})
	r.start()
	exited := func(id string) v1.ContainerState {
		return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: "cri://" + id}}
	}
	waiting := func(reason string) v1.ContainerState {
		return v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason}}
	}
	restarted := running("restarted", "new")
	restarted.LastTerminationState = exited("old")
	r.addPod(nodekit.SourceAPI, "web", "9", running("restarted", "of the pod's namesake"))
	r.pods.Remove("9")
	r.addPod(nodekit.SourceAPI, "web", "1", restarted,
		v1.ContainerStatus{Name: "done", State: exited("done")},
		v1.ContainerStatus{Name: "gone", State: exited("collected")},
		v1.ContainerStatus{Name: "crashing", State: waiting("CrashLoopBackOff"), LastTerminationState: exited("crashed")},
		v1.ContainerStatus{Name: "creating", State: waiting("ContainerCreating")},
		v1.ContainerStatus{Name: "pulling", State: waiting("ImagePullBackOff")})
	for _, c := range []struct {
		path   string
		status int
		body   string
	}{
		{"ns/web/restarted", 200, "log of new"},
		{"ns/web/restarted?previous=true", 200, "log of old"},
		{"ns/web/restarted?previous=false", 200, "log of new"},
		{"ns/web/done", 200, "log of done"},
		{"ns/web/crashing", 200, "log of crashed"},
		{"ns/web/done?previous=true", 400, `previous terminated container "done" in pod "web" not found`},
		{"ns/web/creating", 400, `container "creating" in pod "web" is waiting to start: ContainerCreating`},
		{"ns/web/pulling", 400, "is waiting to start: trying and failing to pull image"},
		{"ns/web/gone", 400, "unable to retrieve container logs for cri://collected"},
		{"ns/web/other", 404, `container "other" not found in pod "web"`},
		{"other/web/done", 404, `pod "web" does not exist`},
		{"ns/web/done?tailLines=-1", 400, "tailLines"},
		{"ns/web/done?limitBytes=0", 400, "limitBytes"},
		{"ns/web/done?sinceSeconds=soon", 400, "sinceSeconds"},
		{"ns/web/done?sinceTime=yesterday", 400, "sinceTime"},
		{"ns/web/done?sinceTime=2026-01-02T15:04:05Z&sinceSeconds=1", 400, "excludes sinceSeconds"},
		{"ns/web/done?stream=Stdin", 400, "stream"},
		{"ns/web/done?stream=Stdout&tailLines=1", 400, "tailLines"},
	} {
		r.expect(admin, "GET /containerLogs/"+c.path, c.status, c.body)
	}
}

func TestFollowedLog(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP 1": false, "HTTP 2": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t)
				r.options.Logs = logFunc(func(ctx context.Context, _ nodekit.ContainerID, opts *v1.PodLogOptions, w io.Writer) error {
					if diff := cmp.Diff(&v1.PodLogOptions{
						Container: "main", Follow: true, Timestamps: true, TailLines: new(int64(0)), LimitBytes: new(int64(9)),
						SinceTime: &metav1.Time{Time: time.Date(2026, 1, 2, 15, 4, 5, 0, time.UTC)},
					}, opts); diff != "" {
						t.Errorf("options (-want +got):\n%s", diff)
					}
					_, _ = w.Write(nil)
					time.Sleep(time.Hour)
					if ctx.Err() == nil {
						_, _ = io.WriteString(w, "late")
					}
					time.Sleep(time.Second)
					return errors.New("the disk failed")
				})
				r.addPod(nodekit.SourceAPI, "web", "1", running("main", "id"))
				client, start := r.start().client(nil), time.Now()
				client.Transport.(*http.Transport).ForceAttemptHTTP2 = http2
				response, err := client.Do(r.request(admin, "GET /containerLogs/ns/web/main?follow=true&timestamps=1&tailLines=0&limitBytes=9&sinceTime=2026-01-02T15:04:05Z"))
				check.Must(t, err)
				defer response.Body.Close()
				if time.Since(start) > 0 || (response.ProtoMajor == 2) != http2 {
					t.Errorf("the header came after %v, over %s", time.Since(start), response.Proto)
				}
				if body, err := io.ReadAll(response.Body); string(body) != "late" || err == nil {
					t.Errorf("got %q, %v; want the late output and then an error", body, err)
				}
			})
		})
	}
}
