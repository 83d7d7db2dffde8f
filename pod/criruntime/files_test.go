package criruntime_test

import (
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
)

func (r *rig) write(path, content string) {
	r.Helper()
	path = filepath.Join(filepath.Dir(r.opts.RootDir), path)
	r.must(os.MkdirAll(filepath.Dir(path), 0o755))
	r.must(os.WriteFile(path, []byte(content), 0o644))
}

func (r *rig) wantFiles(pattern string, want ...string) {
	r.Helper()
	if diff := cmp.Diff(want, r.files(pattern), cmpopts.EquateEmpty()); diff != "" {
		r.Errorf("%s (-want +got):\n%s", pattern, diff)
	}
}

func TestLogsComeAndGoWithTheirContainers(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		pod := newPod("web", v1.RestartPolicyAlways)
		r.start(pod)
		id, _ := nodekit.ParseContainerID(r.main(pod).ContainerID)
		target, err := os.Readlink(filepath.Join(r.opts.LogLinksDir, "web_ns_main-"+id.ID+".log"))
		if want := filepath.Join(r.opts.PodLogsDir, "ns_web_uid-w/main/0.log"); target != want {
			r.Errorf("the link leads to %q (%v), want %q", target, err, want)
		}
		for _, name := range []string{"0.log", "0.log.20260101-000000.gz", "1.log", "10.log"} {
			r.write("pods/ns_web_uid-w/main/"+name, "")
		}
		for range 2 {
			r.exit(pod, 1)
			advance(time.Minute)
		}
		r.wantFiles("pods/*/*/*", "pods/ns_web_uid-w/main/1.log", "pods/ns_web_uid-w/main/10.log")
		if links := r.files("links/*"); len(links) != 2 {
			r.Errorf("links: %q", links)
		}
		r.pods.Remove(pod.UID)
		advance(time.Minute)
		r.wantFiles("pods/*")
		r.wantFiles("links/*")
		r.wantFiles("root/pods/*")
	})
}

func TestLogsOutliveARuntimeThatLostItsState(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.write("pods/ns_web_uid-w/main/4.log.20260101-000000", "")
		r.write("pods/ns_gone_uid-g/main/0.log", "")
		r.write("pods/not-a-pod/file", "")
		pod := newPod("web", v1.RestartPolicyAlways)
		r.start(pod)
		if got := r.main(pod).RestartCount; got != 5 {
			r.Errorf("restart count %d", got)
		}
		r.wantFiles("pods/*", "pods/not-a-pod", "pods/ns_web_uid-w")
	})
}

// leave makes what a pod of an earlier agent leaves: a link, and perhaps the log that it leads to.
func (r *rig) leave(name string, withLog bool) {
	r.Helper()
	log := filepath.Join("ns_"+name+"_uid-"+name, "main/0.log")
	if withLog {
		r.write(filepath.Join("pods", log), "")
	}
	r.must(os.MkdirAll(r.opts.LogLinksDir, 0o755))
	r.must(os.Symlink(filepath.Join(r.opts.PodLogsDir, log), filepath.Join(r.opts.LogLinksDir, name+".log")))
}

func TestOnlyTheLinksOfPodsThatAreGoneAreRemoved(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.leave("gone", true)
		r.leave("dangling", false)
		r.leave("w", false)
		r.write("links/plain", "")
		r.must(os.Symlink("ns_gone_uid-gone/main/0.log", filepath.Join(r.opts.LogLinksDir, "foreign")))
		pod := newPod("web", v1.RestartPolicyAlways)
		r.start(pod)
		r.wantFiles("links/[^w]*", "links/foreign", "links/plain")
		r.wantFiles("links/w.log", "links/w.log")

		r.start(pod)
		r.pods.Remove(pod.UID)
		advance(time.Minute)
		r.wantFiles("links/*", "links/foreign", "links/plain")
	})
}

func TestLogsGoWhereLinksCannotBeMade(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.write("links", "not a directory")
		r.write("pods/ns_gone_uid-g/main/0.log", "")
		r.start()
		r.wantFiles("pods/*")
	})
}

func TestRunningStaticUID(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		ended := newPod("ended", v1.RestartPolicyNever)
		r.start(newPod("bound", v1.RestartPolicyAlways))
		r.pods.Put(nodekit.SourceFile, newPod("static", v1.RestartPolicyAlways))
		r.pods.Put(nodekit.SourceFile, ended)
		r.pods.Put(nodekit.SourceHTTP, newPod("fetched", v1.RestartPolicyAlways))
		advance(time.Minute)
		r.exit(ended, 0)
		advance(time.Minute)
		if got, err := r.runtime.RunningUIDs(r.Context(), nodekit.SourceFile); len(got) != 1 || got[0] != "uid-s" || err != nil {
			r.Errorf("the files' running pods are %q (%v)", got, err)
		}
		for name, want := range map[types.NamespacedName]types.UID{
			{Namespace: "ns", Name: "fetched"}: "uid-f",
			{Namespace: "ns", Name: "static"}:  "uid-s", {Namespace: "other", Name: "static"}: "",
			{Namespace: "ns", Name: "bound"}: "", {Namespace: "ns", Name: "ended"}: "uid-e",
		} {
			if got, err := r.runtime.RunningStaticUID(r.Context(), name); got != want || err != nil {
				r.Errorf("%s runs as %q (%v), want %q", name, got, err, want)
			}
		}
	})
}

// The processes, which only containerd tells, are tested in test/e2e/takeover.
func TestInspectPod(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		pod := newPod("static", v1.RestartPolicyNever)
		pod.Labels = map[string]string{"app": "web"}
		r.start()
		r.pods.Put(nodekit.SourceFile, pod)
		advance(time.Minute)
		main := &pod.Spec.Containers[0]
		for _, wantReady := range []bool{true, false} {
			got, err := r.runtime.InspectPod(r.Context(), pod.UID)
			r.must(err)
			want := nodekit.StartedContainer{SpecHash: nodekit.ContainerHash(main)}
			if got.Ready != wantReady || got.Labels["app"] != "web" || got.Containers[main.Name] != want {
				r.Errorf("got %+v", got)
			}
			if wantReady {
				r.exit(pod, 0)
				advance(time.Minute)
			}
		}
		if got, err := r.runtime.InspectPod(r.Context(), "absent"); got != nil || err != nil {
			r.Errorf("an absent pod gives %+v (%v)", got, err)
		}
	})
}

func TestLeftoversCostTheSameEach(t *testing.T) {
	allocationsEach := func(pods int) (each uint64) {
		withRig(t, critest.Options{}, func(r *rig) {
			for i := range pods {
				r.leave(strconv.Itoa(i), true)
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			r.start()
			runtime.ReadMemStats(&after)
			r.wantFiles("pods/*")
			r.wantFiles("links/*")
			each = (after.Mallocs - before.Mallocs) / uint64(pods)
		})
		return each
	}
	if few, many := allocationsEach(50), allocationsEach(500); many > few*3/2 {
		t.Errorf("a pod costs %d allocations among 50, and %d among 500", few, many)
	}
}

func TestLongestNamesFitInFileNames(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		pod := newPod(strings.Repeat("n", 253), v1.RestartPolicyAlways)
		r.start(pod)
		r.exit(pod, 1)
		advance(time.Minute)
		if r.main(pod).State.Running == nil || len(r.files("links/*.log")) != 1 {
			r.Errorf("status %v, links %q", r.main(pod), r.files("links/*"))
		}
		r.pods.Remove(pod.UID)
		advance(time.Minute)
		r.wantFiles("pods/*")
		r.wantFiles("links/*")
	})
}

func TestNamesCannotLeaveTheirDirectory(t *testing.T) {
	for _, edit := range []func(*v1.Pod){
		func(pod *v1.Pod) { pod.Namespace = "../escaped" },
		func(pod *v1.Pod) { pod.Name = "x/../../escaped" },
		func(pod *v1.Pod) { pod.UID = "../../escaped" },
		func(pod *v1.Pod) { pod.Spec.Containers[0].Name = "../../escaped" },
	} {
		withRig(t, critest.Options{}, func(r *rig) {
			pod := newPod("p", v1.RestartPolicyAlways)
			edit(pod)
			r.start(pod)
			r.wantFiles("escaped*")
			if len(r.cri.Containers()) > 0 {
				r.Errorf("%s runs", pod)
			}
		})
	}
}

func TestTerminationMessage(t *testing.T) {
	const line = "2026-01-01T00:00:00Z stderr F "
	for name, test := range map[string]struct {
		file     string
		fallBack bool
		code     int32
		want     string
	}{
		"from the file":         {file: "done", fallBack: true, code: 1, want: "done"},
		"its end, if long":      {file: "x" + strings.Repeat("y", 4096), want: strings.Repeat("y", 4096)},
		"from the log":          {fallBack: true, code: 1, want: "one\ntwo\n"},
		"no log after success":  {fallBack: true},
		"no log unless invited": {code: 1},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, critest.Options{}, func(r *rig) {
				pod := newPod("job", v1.RestartPolicyNever)
				if test.fallBack {
					pod.Spec.Containers[0].TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
				}
				r.start(pod)
				r.write("root/pods/uid-j/containers/main/0", test.file)
				r.write("pods/ns_job_uid-j/main/0.log", line+"one\n"+line+"two\n")
				r.exit(pod, test.code)
				advance(time.Second)
				if got := r.main(pod).State.Terminated.Message; got != test.want {
					r.Errorf("got %q", got)
				}
			})
		})
	}
}
