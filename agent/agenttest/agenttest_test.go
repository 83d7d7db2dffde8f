package agenttest_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/env"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

// flawed is a runtime that breaks its contract in one way.
type flawed struct {
	*criruntime.Runtime
	flaw string
}

func (f flawed) Watch(ctx context.Context, report func(lifecycle.Report)) error {
	return f.Runtime.Watch(ctx, func(r lifecycle.Report) {
		if f.flaw == "Watch must name that pod" {
			r.Changed = nil
		}
		report(r)
	})
}

func (f flawed) ObservePod(ctx context.Context, uid types.UID) (*nodekit.PodState, error) {
	state, err := f.Runtime.ObservePod(ctx, uid)
	if f.flaw == "an IP" {
		state.IPs = nil
	}
	if all := state.Containers; f.flaw == "must come first" && len(all) == 2 {
		all[0], all[1] = all[1], all[0]
	}
	return state, err
}

func (f flawed) StopContainer(ctx context.Context, id nodekit.ContainerID, grace time.Duration) error {
	if f.flaw == "must be Exited" {
		return nil
	}
	return f.Runtime.StopContainer(ctx, id, grace)
}

func TestCheckRuntime(t *testing.T) {
	for _, flaw := range []string{"", "Watch must name that pod", "an IP", "must come first", "must be Exited"} {
		synctest.Test(t, func(t *testing.T) {
			cri := critest.Start(critest.Options{Images: []string{"idle", "failing"}})
			defer cri.Close()
			cri.SetBehavior(func(_ *runtimeapi.PodSandboxConfig, c *runtimeapi.ContainerConfig) critest.Behavior {
				if c.GetImage().GetImage() == "failing" {
					return critest.Behavior{Exit: &critest.Exit{Code: 3}, RunFor: time.Second}
				}
				return critest.Behavior{}
			})
			dir := t.TempDir()
			runtime, err := criruntime.New(cri.Client(), criruntime.Options{RootDir: dir, PodLogsDir: dir + "/logs", LogLinksDir: dir + "/links"})
			check.Must(t, err)
			workloads := agenttest.Workloads{Idle: v1.Container{Image: "idle"}, Failing: v1.Container{Image: "failing"}}
			expectError(t, agenttest.CheckRuntime(t.Context(), flawed{runtime, flaw}, workloads), flaw)
		})
	}
}

// license is a hook that gives the node's one license to a pod, and records that in a file.
type license struct {
	file, flaw string
	starts     int
	admitted   bool
}

func (*license) HookName() string { return "license" }

func (l *license) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	holder, _ := os.ReadFile(l.file)
	isHolder := string(holder) == string(args.Pod.UID) && l.flaw != "when it is repeated: method AdmitPod"
	if len(holder) > 0 && !isHolder {
		return errors.New("it is taken")
	}
	l.admitted = true
	return os.WriteFile(l.file, []byte(args.Pod.UID), 0o600)
}

func (l *license) ConfigureContainer(_ context.Context, args nodekit.ContainerArgs) error {
	switch l.flaw {
	case "when it is repeated: container":
		l.starts++
	case "has changed the pod":
		args.Container.WorkingDir = "/license"
	}
	if l.admitted || l.flaw != "after a restart" {
		args.Options.Env = append(args.Options.Env, nodekit.EnvVar{Name: "LICENSE", Value: fmt.Sprint(l.starts)})
	}
	return nil
}

func (l *license) ReleasePod(_ context.Context, args nodekit.EndArgs) error {
	holder, err := os.ReadFile(l.file)
	switch {
	case l.flaw == "has never seen":
		return err
	case string(holder) != string(args.UID), l.flaw == "once the first is cleaned up":
		return nil
	default:
		return os.Remove(l.file)
	}
}

func podWithVolume() *v1.Pod {
	return &v1.Pod{Spec: v1.PodSpec{
		Volumes:    []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}},
		Containers: []v1.Container{{Name: "main", VolumeMounts: []v1.VolumeMount{{Name: "data", MountPath: "/data", SubPath: "part"}}}},
	}}
}

func TestCheckHook(t *testing.T) {
	for _, flaw := range []string{
		"", "when it is repeated: method AdmitPod", "when it is repeated: container", "has changed the pod",
		"after a restart", "has never seen", "once the first is cleaned up",
	} {
		file := filepath.Join(t.TempDir(), "holder")
		newHook := func() (nodekit.Hook, error) { return &license{file: file, flaw: flaw}, nil }
		expectError(t, agenttest.CheckHook(t.Context(), newHook, podWithVolume()), flaw)
	}
}

func TestBuiltInHooksConform(t *testing.T) {
	dir := t.TempDir()
	for _, newHook := range []func() (nodekit.Hook, error){
		func() (nodekit.Hook, error) { return volume.New(volume.Options{RootDir: dir, NoMounts: true}) },
		func() (nodekit.Hook, error) { return env.New(env.Options{RootDir: dir}) },
	} {
		check.Must(t, agenttest.CheckHook(t.Context(), newHook, podWithVolume()))
	}
}
