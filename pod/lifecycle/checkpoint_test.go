package lifecycle_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
)

func (r *rig) wantNeverReady(pod *v1.Pod, name string) {
	r.t.Helper()
	for _, s := range r.history(pod) {
		if c := statusOf(s, name); c.Ready || c.State.Running != nil {
			r.t.Fatalf("%s was shown as running: %s", name, summary(s))
		}
	}
}

// kubernetes#122803
func TestInterruptedPostStartIsDeliveredAgain(t *testing.T) {
	hook := postStart(command("sleep", "50s"))
	for name, pod := range map[string]*v1.Pod{
		"app container": newPod("p", never, container("a", hook), container("b")),
		"sidecar":       withInit(newPod("p", always, container("b")), container("a", sidecar, hook)),
	} {
		for _, checkpoints := range []string{"intact", "damaged"} {
			t.Run(name+", "+checkpoints, func(t *testing.T) {
				withRig(t, func(_ *testing.T, r *rig) {
					r.start()
					r.create(pod)
					r.advance(10 * second)
					r.kill()
					if checkpoints == "damaged" {
						r.truncateCheckpoints()
					}
					r.takeTimeline()
					r.start()
					r.advance(49 * second)
					r.wantNeverReady(pod, "a")
					r.advance(time.Minute)
					r.wantOrder("0s exec sleep 50s", "50s start b")
					r.wantStatus(pod, "Running a=ready b=ready")
				})
			})
		}
	}
}

func TestPostStartOfAStaticPodWithoutAMirror(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		pod := static("p", "p", container("a", postStart(command("sleep", "50s"))))
		restart := func() {
			r.kill()
			r.takeTimeline()
			r.startUnsynced()
			r.store.Put(nodekit.SourceFile, pod)
			r.store.MarkSynced(nodekit.SourceFile)
		}
		restart()
		r.advance(10 * second)
		restart()
		r.advance(time.Minute)
		r.wantOrder("2s exec sleep 50s")
		restart()
		r.advance(time.Minute)
		r.wantOrder()

		// It may as well be a kubelet's.
		r.stop()
		r.options.RootDir = t.TempDir()
		restart()
		r.advance(time.Minute)
		r.wantOrder()
		r.wantStatus(pod, "Running a=ready")
	})
}

func TestFinishedPostStartIsNotRepeated(t *testing.T) {
	for _, witness := range []string{"the checkpoint", "the status"} {
		withRig(t, func(t *testing.T, r *rig) {
			r.setAPIAway(witness != "the status")
			r.start()
			pod := r.create(newPod("p", always, container("a", postStart(command("sleep", "1s")))))
			r.advance(5 * second)
			r.kill()
			if witness != "the checkpoint" {
				r.options.RootDir = t.TempDir()
			}
			r.takeTimeline()
			r.start()
			r.wantOrder()
			r.wantStatus(pod, "Running a=ready")
		})
	}
}

func TestPostStartFollowsAStartThatLostItsAnswer(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.after = func(call string) error {
			if call == "start" {
				return errors.New("the answer was lost")
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", never, container("a", postStart(command("sleep", "50s")))))
		r.advance(49 * second)
		r.wantNeverReady(pod, "a")
		r.advance(5 * second)
		r.wantStatus(pod, "Running a=ready")
	})
}

var eviction = nodekit.Termination{Reason: "Evicted", Message: "no room", Grace: 20 * second, Disruption: true}

func (r *rig) beginEviction(pod *v1.Pod) {
	noWait, cancel := context.WithCancel(r.t.Context())
	cancel()
	if err := r.control.EndPod(noWait, pod.UID, eviction); !errors.Is(err, context.Canceled) {
		r.t.Fatalf("EndPod returned %v", err)
	}
	r.advance(second)
}

func TestEvictionOutlivesTheAgent(t *testing.T) {
	for _, policy := range []v1.RestartPolicy{never, onFailure, always} {
		for _, downtime := range []time.Duration{0, time.Minute} {
			withRig(t, func(t *testing.T, r *rig) {
				r.programs["a"] = program{stopDelay: 10 * second}
				r.start()
				pod := r.create(newPod("p", policy, container("a")))
				r.beginEviction(pod)
				r.kill()
				r.advance(downtime)
				r.start()
				r.advance(time.Minute)
				r.wantStatus(pod, "Failed/Evicted a=exit0")
				s := r.status(pod)
				disrupted := slices.ContainsFunc(s.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.DisruptionTarget })
				if s.Message != eviction.Message || !disrupted {
					t.Errorf("message %q, conditions %v", s.Message, s.Conditions)
				}
			})
		}
	}
}

func TestEvictionIsRecordedWhereNoNewFileCanBeMade(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: 10 * second}
		r.start()
		pod := r.create(newPod("p", onFailure, container("a")))
		if err := os.Mkdir(filepath.Join(r.options.RootDir, "nodekit", "pods", ".p.json.new"), 0o700); err != nil {
			t.Fatal(err)
		}
		r.beginEviction(pod)
		r.kill()
		r.start()
		r.advance(time.Minute)
		r.wantStatus(pod, "Failed/Evicted a=exit0")
	})
}

func TestProbeKillOutlivesTheAgent(t *testing.T) {
	for _, downtime := range []time.Duration{0, time.Minute} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.programs["a"] = program{stopDelay: 10 * second}
			r.start()
			pod := r.create(newPod("p", onFailure, container("a", func(c *v1.Container) { c.LivenessProbe = probe("alive", 1) })))
			r.setUnwell("alive", true)
			r.advance(5 * second)
			r.kill()
			r.setUnwell("alive", false)
			r.advance(downtime)
			r.start()
			r.advance(time.Minute)
			r.wantStatus(pod, "Running a=ready#1")
		})
	}
}

func TestCrashBackOffOutlivesTheAgent(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{runFor: second, code: 1}
		r.start()
		r.create(newPod("p", always, container("a")))
		for range 100 {
			r.advance(7 * second)
			r.kill()
			r.start()
		}
		want := []time.Duration{0, 10, 20, 40, 80, 160, 300}
		if got := restartGaps(t, r.takeTimeline()); !slices.Equal(got, want) {
			t.Errorf("gaps are %d, want %d", got, want)
		}
	})
}

func TestTerminationMessageOutlivesTheAgent(t *testing.T) {
	for name, policy := range map[string]v1.RestartPolicy{"finished": never, "evicted": always} {
		withRig(t, func(t *testing.T, r *rig) {
			r.start()
			pod := r.create(newPod("p", policy, container("a")))
			r.setAPIAway(true)
			r.tamperWith(pod, "a", func(_ *simPod, c *nodekit.ContainerState) { c.Message = "the result" })
			if name == "evicted" {
				r.beginEviction(pod)
			}
			r.crash(pod, "a", 0)
			r.advance(second)
			r.kill()
			r.tamperWith(pod, "a", func(_ *simPod, c *nodekit.ContainerState) { c.Message = "" }) // Its file was cleaned up.
			r.start()
			if end := statusOf(r.status(pod), "a").State.Terminated; end == nil || end.Message != "the result" {
				t.Errorf("%s: the container ended with %+v", name, end)
			}
		})
	}
}

func TestSuccessOutlivesTheAgentAndTheRuntime(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", onFailure, container("a")))
		r.setAPIAway(true)
		r.crash(pod, "a", 0)
		r.kill()
		r.locked(func() { clear(r.pods) })
		r.start()
		r.wantStatus(pod, "Succeeded a=exit0")
	})
}

func TestOrdinaryPodHasNoCheckpoint(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["i"], r.programs["a"] = program{runFor: second}, program{stopDelay: 10 * second}
		r.start()
		pod := r.create(withInit(newPod("p", always, container("a")), container("i")))
		r.advance(time.Minute)
		r.delete(pod, 30)
		if files := r.checkpointFiles(); len(files) > 0 {
			t.Errorf("files: %s", files)
		}
	})
}

func TestCheckpointOfAForgottenPodIsRemoved(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		r.kill()
		r.truncateCheckpoints()
		r.startUnsynced() // It sets the file aside.
		r.kill()
		r.locked(func() { clear(r.pods) })
		delete(r.api, pod.UID)
		r.start()
		r.wantGone(pod)
	})
}

func (r *rig) writeCheckpoint(name string, content []byte) {
	dir := filepath.Join(r.options.RootDir, "nodekit", "pods")
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, name), content, 0o600)); err != nil {
		r.t.Fatal(err)
	}
}

// Every release must open this sample.
func TestCheckpointVersion1(t *testing.T) {
	sample, err := os.ReadFile("testdata/checkpoint-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	withRig(t, func(t *testing.T, r *rig) {
		r.writeCheckpoint("p.json", sample)
		pod := newPod("p", never, container("done"), container("lost"))
		r.api[pod.UID] = pod
		r.start()
		r.wantStatus(pod, "Failed/Evicted done=exit3#2 lost=exit137")
		if got := statusOf(r.status(pod), "done").State.Terminated.Message; got != "the result" {
			t.Errorf("the message is %q", got)
		}
	})
}

func TestCheckpointOfALaterReleaseStopsTheManager(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.writeCheckpoint("p.json", []byte(`{"version": 2, "state": {}}`))
		manager, err := lifecycle.New(store.New(nodekit.SourceAPI), r.sim, r, r.options)
		if err != nil {
			t.Fatal(err)
		}
		if err := manager.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "p.json") {
			t.Errorf("Run returned %v", err)
		}
	})
}
