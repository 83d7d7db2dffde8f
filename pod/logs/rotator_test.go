package logs_test

import (
	"compress/gzip"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/logs"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// rotating runs a test beside a rotator that keeps three files and rotates at five bytes.
func rotating(t *testing.T, test func(t *testing.T, r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "")
		rotator, err := logs.NewRotator(r.Client(), r.pods, logs.RotatorOptions{MaxSize: 5, MaxFiles: 3, Interval: time.Minute})
		check.Must(t, err)
		go func() {
			if err := rotator.Run(t.Context()); err != nil {
				t.Error(err)
			}
		}()
		time.Sleep(30 * time.Second) // so that each look is over when a sleep of a minute ends
		test(t, r)
	})
}

// named is the name of the file that is rotated at the nth look.
func named(n int) string {
	return "0.log." + time.Date(2000, 1, 1, 0, n, 0, 0, time.UTC).Local().Format("20060102-150405")
}

// expectAfterALook compares the log directory, with compressed files unpacked.
func (r *rig) expectAfterALook(t *testing.T, want map[string]string) {
	t.Helper()
	time.Sleep(time.Minute)
	paths, _ := filepath.Glob(filepath.Join(filepath.Dir(r.path), "*"))
	got := map[string]string{}
	for _, path := range paths {
		content, err := os.ReadFile(path)
		check.Must(t, err)
		if strings.HasSuffix(path, ".gz") {
			unzipped, err := gzip.NewReader(strings.NewReader(string(content)))
			check.Must(t, err)
			content, err = io.ReadAll(unzipped)
			check.Must(t, err)
		}
		got[filepath.Base(path)] = string(content)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("files (-want +got):\n%s", diff)
	}
}

func TestRotation(t *testing.T) {
	rotating(t, func(t *testing.T, r *rig) {
		check.Must(t, appendTo(r.path, "firs"))
		r.expectAfterALook(t, map[string]string{"0.log": "firs"})
		check.Must(t, appendTo(r.path, "t"))
		r.expectAfterALook(t, map[string]string{"0.log": "", named(2): "first"})
		check.Must(t, appendTo(r.path, "second"))
		r.expectAfterALook(t, map[string]string{"0.log": "", named(3): "second", named(2) + ".gz": "first"})
		check.Must(t, appendTo(r.path, "third"))
		r.expectAfterALook(t, map[string]string{"0.log": "", named(4): "third", named(3) + ".gz": "second"})

		calls := r.Calls()
		time.Sleep(time.Hour)
		if extra := r.Calls() - calls; extra > 0 {
			t.Errorf("%d calls to the runtime while nothing was due", extra)
		}
	})
}

func TestLogIsRotatedWhateverTheStatusShows(t *testing.T) {
	for name, change := range map[string]func(*rig){
		"in postStart": func(r *rig) {
			waiting := v1.ContainerState{Waiting: &v1.ContainerStateWaiting{}}
			r.pods.SetStatus("uid", &v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{{Name: "main", State: waiting}}})
		},
		"unknown pod": func(r *rig) { r.pods.Forget("uid") },
	} {
		t.Run(name, func(t *testing.T) {
			rotating(t, func(t *testing.T, r *rig) {
				change(r)
				check.Must(t, appendTo(r.path, "first"))
				r.expectAfterALook(t, map[string]string{"0.log": "", named(1): "first"})
			})
		})
	}
}

func TestFailedRotationIsUndoneAndRetried(t *testing.T) {
	for name, fault := range map[string]func(context.Context) error{
		"refused": func(context.Context) error { return errors.New("no") },
		"hung":    critest.Hang,
	} {
		t.Run(name, func(t *testing.T) {
			rotating(t, func(t *testing.T, r *rig) {
				heal := critest.Before(r.Runtime, func(ctx context.Context, _ *runtimeapi.ReopenContainerLogRequest) error { return fault(ctx) })
				check.Must(t, appendTo(r.path, "first"))
				r.expectAfterALook(t, map[string]string{"0.log": "first"})
				heal()
				r.expectAfterALook(t, map[string]string{"0.log": "", named(2): "first"})
			})
		})
	}
}

func TestLostReplyKeepsBothFiles(t *testing.T) {
	rotating(t, func(t *testing.T, r *rig) {
		critest.Before(r.Runtime, func(context.Context, *runtimeapi.ReopenContainerLogRequest) error {
			return errors.Join(appendTo(r.path, "new"), errors.New("lost"))
		})
		check.Must(t, appendTo(r.path, "first"))
		r.expectAfterALook(t, map[string]string{"0.log": "new", named(1): "first"})
	})
}

func TestInterruptedRotationIsFinished(t *testing.T) {
	rotating(t, func(t *testing.T, r *rig) {
		check.Must(t, os.Remove(r.path))
		for name, content := range map[string]string{
			named(-1): "renamed", named(-2): "older", named(-2) + ".tmp": "half compressed", "0.log.bak": "not ours", "1.log": "another instance",
		} {
			check.Must(t, appendTo(filepath.Join(filepath.Dir(r.path), name), content))
		}
		r.expectAfterALook(t, map[string]string{
			"0.log": "", named(-1): "renamed", named(-2) + ".gz": "older", "0.log.bak": "not ours", "1.log": "another instance",
		})
	})
}

func TestRotatorRefusesBadOptions(t *testing.T) {
	r := newRig(t, "")
	for field, opts := range map[string]logs.RotatorOptions{"MaxFiles": {MaxFiles: 1}, "Interval": {Interval: -1}, "Workers": {Workers: -1}} {
		if _, err := logs.NewRotator(r.Client(), r.pods, opts); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("got %v, want an error that names %s", err, field)
		}
	}
}

func TestLogThatNoStatusNamesIsFoundAfterAFailedCall(t *testing.T) {
	rotating(t, func(t *testing.T, r *rig) {
		r.pods.Forget("uid")
		heal := critest.Before(r.Runtime, func(context.Context, *runtimeapi.ContainerStatusRequest) error { return errors.New("busy") })
		time.Sleep(time.Minute)
		heal()
		if err := appendTo(r.path, "far too long"); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		if live, _ := os.ReadFile(r.path); len(live) > 0 {
			t.Errorf("the live log still holds %q", live)
		}
	})
}
