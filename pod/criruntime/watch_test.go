package criruntime_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

func TestExitIsNoticed(t *testing.T) {
	for name, test := range map[string]struct {
		legacy, lossy bool
		within        time.Duration
	}{
		"by its event":              {},
		"by polling without events": {legacy: true, within: time.Second},
		"by relisting if it's lost": {lossy: true, within: 30 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, critest.Options{Legacy: test.legacy}, func(r *rig) {
				pod := newPod("job", v1.RestartPolicyNever)
				r.start(pod)
				r.cri.DropEvents(test.lossy)
				r.exit(pod, 3)
				advance(test.within)
				if end := r.main(pod).State.Terminated; r.status(pod).Phase != v1.PodFailed || end.ExitCode != 3 || end.StartedAt.IsZero() || r.main(pod).ImageID == "" {
					r.Errorf("status: %v", r.status(pod))
				}
			})
		})
	}
}

// containerd may change a kill's reason to OOMKilled after the exit, and send no event.
func TestOnlyAKillIsReadAgain(t *testing.T) {
	for code, want := range map[int32]int{137: 1, 1: 0} {
		withRig(t, critest.Options{}, func(r *rig) {
			pod := newPod("job", v1.RestartPolicyNever, func(spec *v1.PodSpec) {
				spec.Containers = append(spec.Containers, v1.Container{Name: "other", Image: "app"})
			})
			r.start(pod)
			r.exit(pod, code)
			advance(time.Second)
			before := r.cri.Calls("ContainerStatus")
			for _, wait := range []time.Duration{time.Second, time.Hour} {
				advance(wait)
				if got := r.cri.Calls("ContainerStatus") - before; got != want {
					r.Errorf("exit %d was read %d more times after another %s, want %d", code, got, wait, want)
				}
			}
		})
	}
}

func TestSteadyPodsCostOnlyTheRelist(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.start(newPod("a", v1.RestartPolicyAlways), newPod("b", v1.RestartPolicyAlways))
		advance(time.Minute)
		before := r.cri.Calls()
		advance(5 * time.Minute)
		if calls := r.cri.Calls() - before; calls != 2*10 {
			r.Errorf("%d calls, want two lists every 30 s", calls)
		}
	})
}

// kubernetes#94829
func TestHungStatusCallHurtsOnlyItsPod(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		hung, other := newPod("hung", v1.RestartPolicyAlways), newPod("other", v1.RestartPolicyAlways)
		r.start(hung, other)
		id, _ := nodekit.ParseContainerID(r.main(hung).ContainerID)
		mend := critest.Before(r.cri, func(ctx context.Context, request *runtimeapi.ContainerStatusRequest) error {
			if request.ContainerId == id.ID {
				return critest.Hang(ctx)
			}
			return nil
		})
		r.exit(hung, 1)
		advance(10 * time.Minute)
		r.exit(other, 1)
		advance(0)
		if got := r.main(other); got.RestartCount != 1 || got.State.Running == nil || r.runtime.Healthy() != nil {
			r.Errorf("the other pod has %v, and the runtime's health is %v", got, r.runtime.Healthy())
		}
		mend()
		advance(3 * time.Minute)
		if got := r.main(hung); got.RestartCount != 1 || got.State.Running == nil {
			r.Errorf("the hung pod did not recover: %v", got)
		}
	})
}

func TestHealthGoesByTheLastSuccessfulList(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		fail := func(context.Context, *runtimeapi.StreamContainersRequest) error {
			return grpcstatus.Error(codes.Internal, "broken")
		}
		want := func(healthy bool, when string) {
			r.Helper()
			if err := r.runtime.Healthy(); (err == nil) != healthy {
				r.Errorf("%s, the health is %v", when, err)
			}
		}
		mend := critest.Before(r.cri, fail)
		r.start()
		want(false, "before any list")
		mend()
		advance(time.Second)
		want(true, "after a list")
		critest.Before(r.cri, fail)
		advance(3*time.Minute - 2*time.Second)
		want(true, "within three minutes")
		advance(4 * time.Second)
		want(false, "after three minutes of failing attempts")
	})
}

func labels(pod *v1.Pod) map[string]string {
	return map[string]string{"io.kubernetes.pod.uid": string(pod.UID), "io.kubernetes.pod.name": pod.Name, "io.kubernetes.pod.namespace": pod.Namespace}
}

func (r *rig) addDead(pod *v1.Pod, containers int) {
	sandbox := r.cri.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: pod.Name, Namespace: pod.Namespace, Uid: string(pod.UID)}, Labels: labels(pod),
	}, runtimeapi.PodSandboxState_SANDBOX_NOTREADY)
	for i := range containers {
		r.cri.AddContainer(sandbox, &runtimeapi.ContainerConfig{
			Metadata: &runtimeapi.ContainerMetadata{Name: "main", Attempt: uint32(i)}, Labels: labels(pod),
		}, runtimeapi.ContainerState_CONTAINER_EXITED)
	}
}

// kubernetes#134750
func TestThousandsOfDeadContainersAreRemoved(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		live := newPod("live", v1.RestartPolicyAlways)
		r.addDead(live, 100)
		for i := range 920 {
			orphan := newPod("orphan", v1.RestartPolicyNever)
			orphan.UID = types.UID(fmt.Sprint(i))
			r.addDead(orphan, 20)
		}
		r.start(live)
		advance(time.Minute)
		if got := r.main(live); got.RestartCount != 100 || got.State.Running == nil || len(r.cri.Containers()) != 2 {
			r.Errorf("%d containers are left, and the live pod has %v", len(r.cri.Containers()), got)
		}
		if calls := r.cri.Calls("ContainerStatus"); calls > 3*920 {
			r.Errorf("%d status calls", calls)
		}
	})
}

func TestSandboxOfAnotherToolIsLeftAlone(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.cri.AddSandbox(&runtimeapi.PodSandboxConfig{Metadata: &runtimeapi.PodSandboxMetadata{Name: "crictl", Uid: "x"}}, runtimeapi.PodSandboxState_SANDBOX_READY)
		r.addDead(newPod("orphan", v1.RestartPolicyNever), 1)
		r.start()
		advance(time.Minute)
		if left := r.cri.Sandboxes(); len(left) != 1 || left[0].Config.Metadata.Name != "crictl" || left[0].Status.State != runtimeapi.PodSandboxState_SANDBOX_READY {
			r.Errorf("left: %v", left)
		}
	})
}

// containerd gives the same kind of error whether or not the program had begun to run.
func TestFailedStartIsAnExit(t *testing.T) {
	for _, message := range []string{
		`failed to start containerd task "1a": context canceled`,
		`exec: "nope": executable file not found in $PATH`,
	} {
		withRig(t, critest.Options{}, func(r *rig) {
			r.cri.SetBehavior(func(*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig) critest.Behavior {
				if r.cri.Calls("CreateContainer") == 1 {
					return critest.Behavior{StartError: message}
				}
				return critest.Behavior{}
			})
			pod := newPod("job", v1.RestartPolicyNever)
			r.start(pod)
			advance(time.Minute)
			if got := r.status(pod); got.Phase != v1.PodFailed || r.main(pod).RestartCount != 0 {
				r.Errorf("after %q: %v", message, got)
			}
		})
	}
}

func TestUpdateContainer(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		pod := newPod("p", v1.RestartPolicyNever)
		r.start(pod)
		live, err := r.runtime.LiveContainers(r.Context())
		if err != nil || len(live) != 1 || live[0].PodUID != pod.UID || live[0].Name != "main" {
			r.Fatalf("got %v, %v", live, err)
		}
		// It comes in the middle of an observation.
		mend := critest.Before(r.cri, func(ctx context.Context, _ *runtimeapi.StreamPodSandboxesRequest) error {
			return r.runtime.UpdateContainer(ctx, live[0].ID, nodekit.CgroupValues{CPUShares: 512, MemoryLimit: 1 << 30})
		})
		_, err = r.runtime.ObservePod(r.Context(), pod.UID)
		r.must(err)
		mend()
		state, err := r.runtime.ObservePod(r.Context(), pod.UID)
		r.must(err)
		if got := state.Containers[0].Resources; got.Requests.Cpu().String() != "500m" || got.Limits.Memory().String() != "1Gi" {
			r.Errorf("observed %v", got)
		}
		r.exit(pod, 0)
		r.must(r.runtime.UpdateContainer(r.Context(), live[0].ID, nodekit.CgroupValues{CPUShares: 2}))
	})
}

// containerd would store such an update and report success, but not apply it.
func TestUpdateNeverOverlapsStart(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		critest.Before(r.cri, func(context.Context, *runtimeapi.StartContainerRequest) error {
			time.Sleep(time.Minute)
			return nil
		})
		r.start(newPod("p", v1.RestartPolicyNever))
		live, err := r.runtime.LiveContainers(r.Context())
		r.must(err)
		r.must(r.runtime.UpdateContainer(r.Context(), live[0].ID, nodekit.CgroupValues{CPUShares: 2}))
		if state := r.cri.Containers()[0].Status.State; state != runtimeapi.ContainerState_CONTAINER_RUNNING {
			r.Errorf("the update returned while the container was %s", state)
		}
	})
}

func TestContainerThatStartsLateIsNotRemoved(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		pod := newPod("job", v1.RestartPolicyNever)
		mend := critest.Before(r.cri, func(ctx context.Context, _ *runtimeapi.StartContainerRequest) error { return critest.Hang(ctx) })
		r.start(pod)
		r.stop()
		mend()
		state, err := r.runtime.ObservePod(r.Context(), pod.UID)
		r.must(err)
		id := state.Containers[0].ID
		r.must(r.runtime.StartContainer(r.Context(), id))
		if err := r.runtime.RemoveGarbage(r.Context(), lifecycle.Garbage{UID: pod.UID, Containers: []nodekit.ContainerID{id}}); err == nil || len(r.cri.Containers()) != 1 {
			r.Errorf("got %v", err)
		}
		r.wantFiles("root/pods/*/*/*/*", "root/pods/uid-j/containers/main/0")
	})
}
