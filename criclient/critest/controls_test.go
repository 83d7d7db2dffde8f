package critest_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

func inBubble(t *testing.T, opts critest.Options, test func(*trial, *critest.Runtime)) {
	synctest.Test(t, func(t *testing.T) {
		opts.Images = []string{"busybox"}
		runtime := critest.Start(opts)
		t.Cleanup(runtime.Close)
		test(newTrial(t, subject{client: runtime.Client(), image: "docker.io/library/busybox:latest"}), runtime)
	})
}

func TestBehaviorFollowsTheClock(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		runtime.SetBehavior(func(*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig) critest.Behavior {
			return critest.Behavior{Exit: &critest.Exit{Code: 137, Reason: "OOMKilled"}, RunFor: time.Hour, StopDelay: 10 * time.Second, StopCode: 143}
		})
		p := t.pod("a")
		for grace, want := range map[int64]struct {
			took time.Duration
			code int32
		}{0: {0, 137}, 5: {5 * time.Second, 137}, 30: {10 * time.Second, 143}} {
			id, start := t.run(p, fmt.Sprint(grace), idle), time.Now()
			t.ok(t.cri.StopContainer(t.ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: grace}))
			equal(t, "time to stop", time.Since(start), want.took)
			t.wantExit(id, want.code, "Error")
		}

		left, ended := t.run(p, "left", idle), t.run(p, "ended", idle)
		t.ok(nil, runtime.Exit(ended, critest.Exit{Code: 1}))
		t.refused(codes.Unknown, "CONTAINER_EXITED")(nil, runtime.Exit(ended, critest.Exit{}))
		time.Sleep(time.Hour - time.Second)
		equal(t, "state", t.status(left).GetState(), running)
		t.wantExit(left, 137, "OOMKilled")
		t.wantExit(ended, 1, "Error")
	})
}

func TestFaults(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		request := t.request(t.pod("a"), "app", idle)
		inject := func(context.Context, *runtimeapi.CreateContainerRequest) error {
			return status.Error(codes.Aborted, "injected")
		}
		remove := critest.Before(runtime, inject)
		t.refused(codes.Aborted, "injected")(t.cri.CreateContainer(t.ctx, request))
		equal(t, "containers after a refusal", len(t.containers(nil)), 0)

		remove()
		critest.After(runtime, inject)
		t.refused(codes.Aborted, "injected")(t.cri.CreateContainer(t.ctx, request))
		equal(t, "containers after a lost reply", len(t.containers(nil)), 1)
		equal(t, "calls", runtime.Calls("CreateContainer", "RunPodSandbox"), 3)

		defer func() { equal(t, "a misspelt method panics", recover() != nil, true) }()
		runtime.Calls("CreateContainers")
	})
}

func TestSnapshotsAreOldestFirst(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		for i := range 20 {
			p := t.pod(fmt.Sprint(i))
			id := t.run(p, "app", idle)
			equal(t, "sandbox", runtime.Sandboxes()[i].Status.GetId(), p.id)
			last := runtime.Containers()[i]
			equal(t, "container", last.Status.GetId(), id)
			equal(t, "its sandbox", last.SandboxID, p.id)
			equal(t, "its command", last.Config.GetCommand()[0], "sh")
		}
	})
}

func TestNetworkNotReady(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		runtime.SetCondition(&runtimeapi.RuntimeCondition{Type: runtimeapi.NetworkReady})
		config := t.podConfig("a", 0)
		t.refused(codes.Unknown, "cni")(t.cri.RunPodSandbox(t.ctx, &runtimeapi.RunPodSandboxRequest{Config: config}))
		config.Linux.SecurityContext.NamespaceOptions.Network = runtimeapi.NamespaceMode_NODE
		t.runPod(config)

		t.ok(t.cri.UpdateRuntimeConfig(t.ctx, &runtimeapi.UpdateRuntimeConfigRequest{
			RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: "127.88.0.0/16"}},
		}))
		equal(t, "CIDR", runtime.PodCIDR(), "127.88.0.0/16")
	})
}

func TestDroppedEventsStayLost(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		t.pod("expired")
		time.Sleep(6 * time.Minute)
		runtime.DropEvents(true)
		t.pod("dropped")
		runtime.DropEvents(false)
		heard := t.pod("heard")
		for event := range t.client.Events(t.ctx) {
			if event.Type != criclient.Relist {
				equal(t, "first event", event.ContainerID, heard.id)
				break
			}
		}
	})
}

func TestStalledSubscriberBlocksContainers(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		ctx, unsubscribe := context.WithCancel(t.ctx)
		defer unsubscribe()
		t.ok(t.cri.GetContainerEvents(ctx, &runtimeapi.GetEventsRequest{}))
		synctest.Wait()

		config := t.podConfig("a", 0)
		config.Annotations = map[string]string{"padding": fmt.Sprintf("%20000s", "")} // soon fills gRPC's buffers
		request := t.request(t.runPod(config), "app", idle)
		var err error
		for ; err == nil && request.Config.Metadata.Attempt < 1000; request.Config.Metadata.Attempt++ {
			_, err = t.cri.CreateContainer(t.ctx, request)
		}
		equal(t, "outcome", status.Code(err), codes.DeadlineExceeded)
		unsubscribe()
		t.create(request)
	})
}

func TestStats(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		p := t.pod("a")
		id := t.run(p, "app", idle)
		uses := func(bytes uint64) *runtimeapi.MemoryUsage {
			return &runtimeapi.MemoryUsage{WorkingSetBytes: &runtimeapi.UInt64Value{Value: bytes}}
		}
		t.ok(nil, runtime.SetContainerStats(id, &runtimeapi.ContainerStats{Memory: uses(1)}))
		t.ok(nil, runtime.SetSandboxStats(p.id, &runtimeapi.LinuxPodSandboxStats{Memory: uses(2)}))
		pod, err := t.cri.PodSandboxStats(t.ctx, &runtimeapi.PodSandboxStatsRequest{PodSandboxId: p.id})
		t.ok(pod, err)
		equal(t, "pod", pod.GetStats().GetLinux().GetMemory().GetWorkingSetBytes().GetValue(), 2)
		equal(t, "container", pod.GetStats().GetLinux().GetContainers()[0].GetMemory().GetWorkingSetBytes().GetValue(), 1)

		t.ok(nil, runtime.Exit(id, critest.Exit{}))
		container, err := t.cri.ContainerStats(t.ctx, &runtimeapi.ContainerStatsRequest{ContainerId: id})
		t.ok(container, err)
		equal(t, "memory after exit", container.GetStats().GetMemory(), nil)
	})
}

func TestAddImageMovesATag(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *trial, runtime *critest.Runtime) {
		runtime.AddImage(&runtimeapi.Image{Id: "sha256:new", RepoTags: []string{t.image}})
		tags := map[bool]int{}
		for image, err := range t.client.Images(t.ctx, nil) {
			t.ok(image, err)
			tags[image.GetId() == "sha256:new"] = len(image.GetRepoTags())
		}
		equal(t, "tags by newness", fmt.Sprint(tags), "map[false:0 true:1]")
		equal(t, "image of a new container", t.status(t.run(t.pod("a"), "app", idle)).GetImageId(), "sha256:new")
	})
}

func TestStreamingURLs(t *testing.T) {
	inBubble(t, critest.Options{StreamingURL: "http://localhost"}, func(t *trial, _ *critest.Runtime) {
		p := t.pod("a")
		id := t.run(p, "app", idle)
		exec, err := t.cri.Exec(t.ctx, &runtimeapi.ExecRequest{ContainerId: id})
		t.ok(exec, err)
		equal(t, "exec", exec.GetUrl(), "http://localhost/exec/"+id)
		attach, err := t.cri.Attach(t.ctx, &runtimeapi.AttachRequest{ContainerId: id})
		t.ok(attach, err)
		equal(t, "attach", attach.GetUrl(), "http://localhost/attach/"+id)
		forward, err := t.cri.PortForward(t.ctx, &runtimeapi.PortForwardRequest{PodSandboxId: p.id})
		t.ok(forward, err)
		equal(t, "port forward", forward.GetUrl(), "http://localhost/portforward/"+p.id)
	})
}
