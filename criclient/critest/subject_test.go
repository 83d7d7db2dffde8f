package critest_test

import (
	"context"
	"iter"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

const (
	uidLabel = "io.kubernetes.pod.uid"

	ready    = runtimeapi.PodSandboxState_SANDBOX_READY
	notReady = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
	created  = runtimeapi.ContainerState_CONTAINER_CREATED
	running  = runtimeapi.ContainerState_CONTAINER_RUNNING
	exited   = runtimeapi.ContainerState_CONTAINER_EXITED

	// patience suits a real runtime on a loaded machine.
	patience = 2 * time.Minute
)

// The commands that the contract runs. A real runtime executes them, and
// imitate tells the fake what they do.
const (
	idle     = `sh -c trap 'exit 0' TERM; touch /ready; while :; do sleep 3600 & wait; done`
	stubborn = "sleep 3600" // as process 1 it ignores SIGTERM
	succeed  = "true"
	fail     = "sh -c exit 3"
	missing  = "/missing"
	greet    = "sh -c echo out; echo err >&2; exit 2"
	isReady  = "test -e /ready"
)

func argv(command string) []string { return strings.SplitN(command, " ", 3) }

func imitate(_ *runtimeapi.PodSandboxConfig, config *runtimeapi.ContainerConfig) critest.Behavior {
	switch strings.Join(config.GetCommand(), " ") {
	case stubborn:
		return critest.Behavior{StopDelay: time.Hour}
	case succeed:
		return critest.Behavior{Exit: &critest.Exit{}}
	case fail:
		return critest.Behavior{Exit: &critest.Exit{Code: 3}, RunFor: time.Millisecond}
	case missing:
		return critest.Behavior{StartError: "/missing: no such file or directory"}
	}
	return critest.Behavior{Exec: func(ctx context.Context, command []string) (*runtimeapi.ExecSyncResponse, error) {
		switch strings.Join(command, " ") {
		case greet:
			return &runtimeapi.ExecSyncResponse{Stdout: []byte("out\n"), Stderr: []byte("err\n"), ExitCode: 2}, nil
		case stubborn:
			<-ctx.Done()
		}
		return &runtimeapi.ExecSyncResponse{}, nil
	}}
}

// A subject is a runtime under the contract, with what differs between them.
type subject struct {
	client       *criclient.Client
	legacy       bool
	image        string // is present, and has busybox
	cgroupParent string
	pullable     func(*testing.T) (name string)
	killSandbox  func(t *testing.T, id string)
	down, up     func(*testing.T)
}

// A trial is one test of one subject.
type trial struct {
	*testing.T
	subject
	ctx context.Context
	cri runtimeapi.RuntimeServiceClient
}

func newTrial(t *testing.T, s subject) *trial {
	return &trial{T: t, subject: s, ctx: t.Context(), cri: s.client.RuntimeService()}
}

func (t *trial) ok(_ any, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// refused returns a check that a call failed with the code, and mentioned text.
func (t *trial) refused(code codes.Code, text string) func(any, error) {
	return func(_ any, err error) {
		t.Helper()
		if status.Code(err) != code || !strings.Contains(err.Error(), text) {
			t.Errorf("got error %v, want %v with %q", err, code, text)
		}
	}
}

func (t *trial) eventually(what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// A pod is a running sandbox. Its UID is unique to the trial.
type pod struct {
	id     string
	config *runtimeapi.PodSandboxConfig
}

func (t *trial) podConfig(name string, attempt uint32) *runtimeapi.PodSandboxConfig {
	uid := t.Name()[strings.LastIndex(t.Name(), "/")+1:] + "-" + name
	return &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: name, Namespace: "contract", Uid: uid, Attempt: attempt},
		Labels:   map[string]string{uidLabel: uid},
		Linux: &runtimeapi.LinuxPodSandboxConfig{
			CgroupParent:    t.cgroupParent,
			SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: ownProcesses()},
		},
	}
}

func ownProcesses() *runtimeapi.NamespaceOption {
	return &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
}

func (t *trial) runPod(config *runtimeapi.PodSandboxConfig) pod {
	t.Helper()
	response, err := t.cri.RunPodSandbox(t.ctx, &runtimeapi.RunPodSandboxRequest{Config: config})
	t.ok(response, err)
	p := pod{id: response.GetPodSandboxId(), config: config}
	t.Cleanup(func() {
		t.ok(t.cri.RemovePodSandbox(context.WithoutCancel(t.ctx), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: p.id}))
	})
	return p
}

func (t *trial) pod(name string) pod {
	t.Helper()
	return t.runPod(t.podConfig(name, 0))
}

func (t *trial) request(p pod, name, command string) *runtimeapi.CreateContainerRequest {
	return &runtimeapi.CreateContainerRequest{PodSandboxId: p.id, SandboxConfig: p.config, Config: &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: name},
		Image:    &runtimeapi.ImageSpec{Image: t.image},
		Command:  argv(command),
		Labels:   p.config.GetLabels(),
		Linux: &runtimeapi.LinuxContainerConfig{
			Resources:       &runtimeapi.LinuxContainerResources{CpuShares: 100, MemoryLimitInBytes: 64 << 20},
			SecurityContext: &runtimeapi.LinuxContainerSecurityContext{NamespaceOptions: ownProcesses()},
		},
	}}
}

func (t *trial) create(request *runtimeapi.CreateContainerRequest) string {
	t.Helper()
	response, err := t.cri.CreateContainer(t.ctx, request)
	t.ok(response, err)
	return response.GetContainerId()
}

func (t *trial) run(p pod, name, command string) string {
	t.Helper()
	id := t.create(t.request(p, name, command))
	t.ok(t.cri.StartContainer(t.ctx, &runtimeapi.StartContainerRequest{ContainerId: id}))
	return id
}

func (t *trial) status(id string) *runtimeapi.ContainerStatus {
	t.Helper()
	response, err := t.cri.ContainerStatus(t.ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id})
	t.ok(response, err)
	return response.GetStatus()
}

func (t *trial) sandboxStatus(p pod) *runtimeapi.PodSandboxStatus {
	t.Helper()
	response, err := t.cri.PodSandboxStatus(t.ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: p.id})
	t.ok(response, err)
	return response.GetStatus()
}

func (t *trial) wantExit(id string, code int32, reason string) {
	t.Helper()
	t.eventually("the container to exit", func() bool { return t.status(id).GetState() == exited })
	if s := t.status(id); s.GetExitCode() != code || s.GetReason() != reason || s.GetFinishedAt() < s.GetCreatedAt() {
		t.Errorf("got %v, want exit code %d and reason %s", s, code, reason)
	}
}

func equal[T comparable](t *trial, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func idsOf[T any](t *trial, items iter.Seq2[*T, error], id func(*T) string) []string {
	t.Helper()
	var ids []string
	for item, err := range items {
		t.ok(item, err)
		ids = append(ids, id(item))
	}
	return ids
}

func (t *trial) wantIDs(got []string, want ...string) {
	t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Errorf("got IDs %v, want %v", got, want)
	}
}

func (t *trial) containers(filter *runtimeapi.ContainerFilter) []string {
	t.Helper()
	return idsOf(t, t.client.Containers(t.ctx, filter), (*runtimeapi.Container).GetId)
}

func (t *trial) sandboxes(filter *runtimeapi.PodSandboxFilter) []string {
	t.Helper()
	return idsOf(t, t.client.Sandboxes(t.ctx, filter), (*runtimeapi.PodSandbox).GetId)
}

func (t *trial) containerStats(filter *runtimeapi.ContainerStatsFilter) []string {
	t.Helper()
	return idsOf(t, t.client.ContainerStats(t.ctx, filter), func(s *runtimeapi.ContainerStats) string { return s.GetAttributes().GetId() })
}

func (t *trial) sandboxStats(filter *runtimeapi.PodSandboxStatsFilter) []string {
	t.Helper()
	return idsOf(t, t.client.SandboxStats(t.ctx, filter), func(s *runtimeapi.PodSandboxStats) string { return s.GetAttributes().GetId() })
}

// watch returns a function that skips events until one of a type, about an ID.
func (t *trial) watch() func(kind criclient.EventType, id string) criclient.Event {
	ctx, cancel := context.WithTimeout(t.ctx, patience)
	next, stop := iter.Pull(t.client.Events(ctx))
	t.Cleanup(func() {
		cancel()
		stop()
	})
	return func(kind criclient.EventType, id string) criclient.Event {
		t.Helper()
		for {
			event, ok := next()
			if !ok {
				t.Fatalf("no %s event came for %q", kind, id)
			}
			if event.Type == kind && event.ContainerID == id {
				return event
			}
		}
	}
}
