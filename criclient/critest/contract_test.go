package critest_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

// runContract holds a runtime, through criclient, to all that the fake claims
// of containerd. Each part starts with no sandboxes and leaves none.
func runContract(t *testing.T, s subject) {
	for _, part := range []struct {
		name string
		run  func(*trial)
	}{
		{"identity", identity},
		{"sandboxLife", sandboxLife},
		{"sandboxDeath", sandboxDeath},
		{"containerLife", containerLife},
		{"exits", exits},
		{"names", names},
		{"unknownIDs", unknownIDs},
		{"execSync", execSync},
		{"resources", resources},
		{"lists", lists},
		{"images", images},
		{"events", events},
		{"restart", restart},
		{"largeContainers", largeContainers},
		{"largeSandboxes", largeSandboxes},
	} {
		t.Run(part.name, func(t *testing.T) { part.run(newTrial(t, s)) })
	}
}

func TestContractOnFake(t *testing.T) {
	for name, legacy := range map[string]bool{"current": false, "legacy": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const image = "nodekit.test/busybox:1"
			runtime := critest.Start(critest.Options{Legacy: legacy, Images: []string{image}})
			t.Cleanup(runtime.Close)
			runtime.SetBehavior(imitate)
			runContract(t, subject{
				client:   runtime.Client(),
				legacy:   legacy,
				image:    image,
				pullable: func(*testing.T) string { return "nodekit.test/pulled:1" },
				killSandbox: func(t *testing.T, id string) {
					if err := runtime.KillSandbox(id); err != nil {
						t.Fatal(err)
					}
				},
				down: func(*testing.T) { runtime.Down() },
				up:   func(*testing.T) { runtime.Up() },
			})
		})
	}
}

func identity(t *trial) {
	version, err := t.cri.Version(t.ctx, &runtimeapi.VersionRequest{})
	t.ok(version, err)
	equal(t, "API version", version.GetRuntimeApiVersion(), "v1")

	state, err := t.cri.Status(t.ctx, &runtimeapi.StatusRequest{})
	t.ok(state, err)
	conditions := map[string]bool{}
	for _, c := range state.GetStatus().GetConditions() {
		conditions[c.GetType()] = c.GetStatus()
	}
	equal(t, "ready", conditions[runtimeapi.RuntimeReady] && conditions[runtimeapi.NetworkReady], true)
	equal(t, "reports handlers", len(state.GetRuntimeHandlers()) > 0, !t.legacy)

	driver, err := t.client.CgroupDriver(t.ctx, criclient.Systemd)
	t.ok(driver, err)
	equal(t, "the configured driver is used", driver == criclient.Systemd, t.legacy)
}

func sandboxLife(t *trial) {
	p := t.pod("a")
	s := t.sandboxStatus(p)
	equal(t, "state", s.GetState(), ready)
	equal(t, "UID", s.GetMetadata().GetUid(), p.config.GetMetadata().GetUid())
	equal(t, "has an address", s.GetNetwork().GetIp() != "", true)
	alive, unstarted := t.run(p, "alive", stubborn), t.create(t.request(p, "unstarted", idle))

	for range 2 {
		t.ok(t.cri.StopPodSandbox(t.ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: p.id}))
	}
	s = t.sandboxStatus(p)
	equal(t, "state", s.GetState(), notReady)
	equal(t, "address", s.GetNetwork().GetIp(), "")
	t.wantExit(alive, 137, "Error")
	equal(t, "state", t.status(unstarted).GetState(), created)
	if _, err := t.cri.CreateContainer(t.ctx, t.request(p, "late", idle)); err == nil {
		t.Error("a container was created in a stopped sandbox")
	}
	t.refused(codes.Unknown, "is not running")(t.cri.StartContainer(t.ctx, &runtimeapi.StartContainerRequest{ContainerId: unstarted}))
	t.wantExit(unstarted, 128, "StartError")

	t.ok(t.cri.RemovePodSandbox(t.ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: p.id}))
	t.wantIDs(t.sandboxes(nil))
	t.wantIDs(t.containers(nil))

	host := t.podConfig("host", 0)
	host.Linux.SecurityContext.NamespaceOptions.Network = runtimeapi.NamespaceMode_NODE
	s = t.sandboxStatus(t.runPod(host))
	equal(t, "address", s.GetNetwork().GetIp(), "")
	equal(t, "network", s.GetLinux().GetNamespaces().GetOptions().GetNetwork(), runtimeapi.NamespaceMode_NODE)

	t.refused(codes.Unknown, "no runtime for")(t.cri.RunPodSandbox(t.ctx, &runtimeapi.RunPodSandboxRequest{Config: t.podConfig("b", 0), RuntimeHandler: "absent"}))
}

func sandboxDeath(t *trial) {
	p := t.pod("a")
	id, ip := t.run(p, "app", idle), t.sandboxStatus(p).GetNetwork().GetIp()
	t.killSandbox(t.T, p.id)
	t.eventually("the sandbox to die", func() bool { return t.sandboxStatus(p).GetState() == notReady })
	equal(t, "address", t.sandboxStatus(p).GetNetwork().GetIp(), ip)
	equal(t, "container", t.status(id).GetState(), running)
}

func containerLife(t *trial) {
	p := t.pod("a")
	image, err := t.client.ImageService().ImageStatus(t.ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: t.image}})
	t.ok(image, err)
	request := t.request(p, "app", idle)
	request.Config.Image.Image = image.GetImage().GetId()
	request.Config.Annotations = map[string]string{"note": "kept"}
	id := t.create(request)

	s := t.status(id)
	equal(t, "state", s.GetState(), created)
	equal(t, "start time", s.GetStartedAt(), 0)
	equal(t, "annotation", s.GetAnnotations()["note"], "kept")
	equal(t, "image", s.GetImage().GetImage(), t.image)
	equal(t, "has an image reference", s.GetImageRef() != "", true)
	equal(t, "has the image ID", s.GetImageId() == image.GetImage().GetId(), !t.legacy)
	t.ok(t.cri.StopContainer(t.ctx, &runtimeapi.StopContainerRequest{ContainerId: id}))
	equal(t, "state after an early stop", t.status(id).GetState(), created)

	start := &runtimeapi.StartContainerRequest{ContainerId: id}
	t.ok(t.cri.StartContainer(t.ctx, start))
	s = t.status(id)
	equal(t, "state", s.GetState(), running)
	equal(t, "started after creation", s.GetStartedAt() > s.GetCreatedAt(), true)
	t.refused(codes.Unknown, "CONTAINER_RUNNING")(t.cri.StartContainer(t.ctx, start))

	t.eventually("the signal handler", func() bool {
		response, err := t.cri.ExecSync(t.ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: argv(isReady)})
		t.ok(response, err)
		return response.GetExitCode() == 0
	})
	for range 2 {
		t.ok(t.cri.StopContainer(t.ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: 100}))
		equal(t, "state", t.status(id).GetState(), exited)
	}
	t.wantExit(id, 0, "Completed")
	t.refused(codes.Unknown, "CONTAINER_EXITED")(t.cri.StartContainer(t.ctx, start))

	for _, id := range []string{id, t.run(p, "running", idle)} {
		t.ok(t.cri.RemoveContainer(t.ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id}))
	}
	t.wantIDs(t.containers(nil))
}

func exits(t *trial) {
	p := t.pod("a")
	t.wantExit(t.run(p, "succeed", succeed), 0, "Completed")
	t.wantExit(t.run(p, "fail", fail), 3, "Error")

	for grace := range int64(2) {
		id := t.run(p, fmt.Sprint("stubborn-", grace), stubborn)
		t.ok(t.cri.StopContainer(t.ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: grace}))
		t.wantExit(id, 137, "Error")
	}

	id := t.create(t.request(p, "missing", missing))
	t.refused(codes.Unknown, "no such file")(t.cri.StartContainer(t.ctx, &runtimeapi.StartContainerRequest{ContainerId: id}))
	t.wantExit(id, 128, "StartError")
	equal(t, "start time", t.status(id).GetStartedAt(), 0)
}

func names(t *trial) {
	taken := t.refused(codes.FailedPrecondition, "is reserved for")
	if t.legacy {
		taken = t.refused(codes.Unknown, "is reserved for")
	}
	first := t.pod("a")
	taken(t.cri.RunPodSandbox(t.ctx, &runtimeapi.RunPodSandboxRequest{Config: first.config}))
	second := t.runPod(t.podConfig("a", 1))

	t.create(t.request(first, "app", idle))
	again := t.request(second, "app", idle)
	taken(t.cri.CreateContainer(t.ctx, again))
	again.Config.Metadata.Attempt = 1
	t.create(again)

	t.ok(t.cri.RemovePodSandbox(t.ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: first.id}))
	t.create(t.request(t.pod("a"), "app", idle))
}

func unknownIDs(t *trial) {
	id, notFound := strings.Repeat("0", 64), t.refused(codes.NotFound, "not found")
	notFound(t.cri.PodSandboxStatus(t.ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: id}))
	notFound(t.cri.ContainerStatus(t.ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id}))
	notFound(t.cri.StartContainer(t.ctx, &runtimeapi.StartContainerRequest{ContainerId: id}))
	notFound(t.cri.ExecSync(t.ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: argv(succeed)}))
	notFound(t.cri.CreateContainer(t.ctx, t.request(pod{id: id, config: t.podConfig("a", 0)}, "app", idle)))
	t.ok(t.cri.RemovePodSandbox(t.ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id}))
	t.ok(t.cri.RemoveContainer(t.ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id}))
	t.wantIDs(t.containers(&runtimeapi.ContainerFilter{PodSandboxId: id}))
	t.wantIDs(t.sandboxes(&runtimeapi.PodSandboxFilter{Id: id}))

	stopped := t.ok
	if t.legacy {
		stopped = notFound
	}
	stopped(t.cri.StopPodSandbox(t.ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: id}))
	stopped(t.cri.StopContainer(t.ctx, &runtimeapi.StopContainerRequest{ContainerId: id}))
}

func execSync(t *trial) {
	p := t.pod("a")
	id := t.run(p, "app", idle)
	response, err := t.cri.ExecSync(t.ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: argv(greet)})
	t.ok(response, err)
	equal(t, "result", fmt.Sprintf("%s%s%d", response.GetStdout(), response.GetStderr(), response.GetExitCode()), "out\nerr\n2")

	t.refused(codes.DeadlineExceeded, "")(t.cri.ExecSync(t.ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: argv(stubborn), Timeout: 1}))
	unstarted := t.create(t.request(p, "unstarted", idle))
	t.refused(codes.Unknown, "CONTAINER_CREATED")(t.cri.ExecSync(t.ctx, &runtimeapi.ExecSyncRequest{ContainerId: unstarted, Cmd: argv(succeed)}))
}

func resources(t *trial) {
	p := t.pod("a")
	id := t.run(p, "app", idle)
	equal(t, "shares", t.status(id).GetResources().GetLinux().GetCpuShares(), 100)
	t.ok(t.cri.UpdateContainerResources(t.ctx, &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: id, Linux: &runtimeapi.LinuxContainerResources{CpuShares: 200},
	}))
	updated := t.status(id).GetResources().GetLinux()
	equal(t, "shares", updated.GetCpuShares(), 200)
	equal(t, "memory", updated.GetMemoryLimitInBytes(), 64<<20)

	_, err := t.cri.UpdatePodSandboxResources(t.ctx, &runtimeapi.UpdatePodSandboxResourcesRequest{PodSandboxId: p.id, Resources: updated})
	equal(t, "pod resize", status.Code(err), t.unlessLegacy())
}

// unlessLegacy is the outcome of a call that containerd 1.6 lacks.
func (t *trial) unlessLegacy() codes.Code {
	if t.legacy {
		return codes.Unimplemented
	}
	return codes.OK
}

func lists(t *trial) {
	a, b, stopped := t.pod("a"), t.pod("b"), t.pod("stopped")
	t.ok(t.cri.StopPodSandbox(t.ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: stopped.id}))
	a1, a2, b1 := t.run(a, "1", idle), t.run(a, "2", succeed), t.run(b, "1", idle)
	t.wantExit(a2, 0, "Completed")

	t.wantIDs(t.containers(nil), a1, a2, b1)
	t.wantIDs(t.containers(&runtimeapi.ContainerFilter{Id: a2}), a2)
	t.wantIDs(t.containers(&runtimeapi.ContainerFilter{LabelSelector: b.config.GetLabels()}), b1)
	t.wantIDs(t.containers(&runtimeapi.ContainerFilter{PodSandboxId: a.id, State: &runtimeapi.ContainerStateValue{State: running}}), a1)
	t.wantIDs(t.containers(&runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: created}}))
	t.wantIDs(t.containers(&runtimeapi.ContainerFilter{PodSandboxId: a.id, LabelSelector: b.config.GetLabels()}))

	t.wantIDs(t.sandboxes(nil), a.id, b.id, stopped.id)
	t.wantIDs(t.sandboxes(&runtimeapi.PodSandboxFilter{Id: a.id}), a.id)
	t.wantIDs(t.sandboxes(&runtimeapi.PodSandboxFilter{LabelSelector: b.config.GetLabels()}), b.id)
	t.wantIDs(t.sandboxes(&runtimeapi.PodSandboxFilter{State: &runtimeapi.PodSandboxStateValue{State: ready}}), a.id, b.id)

	t.wantIDs(t.containerStats(nil), a1, a2, b1)
	t.wantIDs(t.containerStats(&runtimeapi.ContainerStatsFilter{PodSandboxId: b.id}), b1)
	t.wantIDs(t.sandboxStats(nil), a.id, b.id)
	t.wantIDs(t.sandboxStats(&runtimeapi.PodSandboxStatsFilter{Id: b.id}), b.id)
	t.wantIDs(t.sandboxStats(&runtimeapi.PodSandboxStatsFilter{Id: stopped.id}))

	if t.legacy {
		t.refused(codes.Unknown, "not in ready state")(t.cri.ListPodSandboxStats(t.ctx, &runtimeapi.ListPodSandboxStatsRequest{}))
		var last error
		for _, err := range t.client.SandboxMetrics(t.ctx) {
			last = err
		}
		equal(t, "metrics", status.Code(last), codes.Unimplemented)
	} else {
		t.wantIDs(idsOf(t, t.client.SandboxMetrics(t.ctx), (*runtimeapi.PodSandboxMetrics).GetPodSandboxId), a.id, b.id)
	}
}

func images(t *trial) {
	service, spec := t.client.ImageService(), &runtimeapi.ImageSpec{Image: t.pullable(t.T)}
	find := func() *runtimeapi.Image {
		response, err := service.ImageStatus(t.ctx, &runtimeapi.ImageStatusRequest{Image: spec})
		t.ok(response, err)
		return response.GetImage()
	}
	listed := func(id string) bool {
		return slices.Contains(idsOf(t, t.client.Images(t.ctx, nil), (*runtimeapi.Image).GetId), id)
	}
	equal(t, "image before the pull", find(), nil)
	request := t.request(t.pod("a"), "app", idle)
	request.Config.Image = spec
	t.refused(codes.NotFound, "not found")(t.cri.CreateContainer(t.ctx, request))

	pulled, err := service.PullImage(t.ctx, &runtimeapi.PullImageRequest{Image: spec})
	t.ok(pulled, err)
	image := find()
	equal(t, "reference", pulled.GetImageRef(), image.GetId())
	equal(t, "listed", listed(image.GetId()), true)
	t.wantIDs(image.GetRepoTags(), spec.GetImage())
	t.wantIDs(image.GetRepoDigests(), t.status(t.create(request)).GetImageRef())

	for range 2 {
		t.ok(service.RemoveImage(t.ctx, &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: image.GetId()}}))
	}
	equal(t, "image after removal", find(), nil)
	equal(t, "listed", listed(image.GetId()), false)

	info, err := service.ImageFsInfo(t.ctx, &runtimeapi.ImageFsInfoRequest{})
	t.ok(info, err)
	equal(t, "image filesystems", len(info.GetImageFilesystems()), 1)
}

func events(t *trial) {
	await := t.watch()
	if t.legacy {
		equal(t, "cause", status.Code(await(criclient.Interrupted, "").Err), codes.Unimplemented)
		return
	}
	await(criclient.Relist, "")
	p := t.pod("a")
	inPod := func(kind criclient.EventType, id string) {
		t.Helper()
		event := await(kind, id)
		equal(t, "sandbox of "+string(kind), event.SandboxID, p.id)
		equal(t, "pod of "+string(kind), string(event.PodUID), p.config.GetMetadata().GetUid())
	}
	inPod(criclient.Started, p.id)

	id := t.run(p, "app", stubborn)
	inPod(criclient.Created, id)
	inPod(criclient.Started, id)
	t.ok(t.cri.StopContainer(t.ctx, &runtimeapi.StopContainerRequest{ContainerId: id}))
	inPod(criclient.Stopped, id)
	t.ok(t.cri.RemoveContainer(t.ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id}))
	inPod(criclient.Deleted, id)
	t.ok(t.cri.StopPodSandbox(t.ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: p.id}))
	inPod(criclient.Stopped, p.id)
	t.ok(t.cri.RemovePodSandbox(t.ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: p.id}))
	inPod(criclient.Deleted, p.id)
}

func restart(t *trial) {
	id, await := t.run(t.pod("a"), "app", stubborn), t.watch()
	if !t.legacy {
		await(criclient.Relist, "")
	}
	t.down(t.T)
	await(criclient.Interrupted, "")
	t.refused(codes.Unavailable, "")(t.cri.Status(t.ctx, &runtimeapi.StatusRequest{}))

	t.up(t.T)
	t.eventually("the client to reconnect", func() bool {
		_, err := t.cri.Status(t.ctx, &runtimeapi.StatusRequest{})
		return err == nil
	})
	t.wantIDs(t.containers(&runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: running}}), id)
	if !t.legacy {
		await(criclient.Relist, "")
		t.ok(t.cri.StopContainer(t.ctx, &runtimeapi.StopContainerRequest{ContainerId: id}))
		await(criclient.Stopped, id)
	}
}

// largeContainers has 120 containers with 200 KB of annotations each.
func largeContainers(t *trial) {
	var want []string
	for i := range 6 {
		p := t.pod(fmt.Sprint(i))
		for j := range 20 {
			request := t.request(p, fmt.Sprint(j), idle)
			request.Config.Annotations = map[string]string{"padding": strings.Repeat("x", 200_000)}
			want = append(want, t.create(request))
		}
	}
	t.refused(codes.ResourceExhausted, "trying to send")(t.cri.ListContainers(t.ctx, &runtimeapi.ListContainersRequest{}))
	if !t.legacy {
		stream, err := t.cri.StreamContainers(t.ctx, &runtimeapi.StreamContainersRequest{})
		t.ok(stream, err)
		t.refused(codes.ResourceExhausted, "trying to send")(stream.Recv())
	}
	t.wantIDs(t.containers(nil), want...)
	t.wantIDs(t.containerStats(nil), want...)
}

func largeSandboxes(t *trial) {
	var pods []pod
	for i := range 6 {
		config := t.podConfig(fmt.Sprint(i), 0)
		config.Annotations = map[string]string{"padding": strings.Repeat("x", 3<<20)}
		pods = append(pods, t.runPod(config))
	}
	t.create(t.request(pods[0], "app", idle))

	var found []string
	var last error
	for sandbox, err := range t.client.Sandboxes(t.ctx, nil) {
		if last = err; err == nil {
			found = append(found, sandbox.GetId())
		}
	}
	equal(t, "partial", errors.Is(last, criclient.ErrPartialList), true)
	t.wantIDs(found, pods[0].id)
	t.wantIDs(t.sandboxes(&runtimeapi.PodSandboxFilter{LabelSelector: pods[1].config.GetLabels()}), pods[1].id)
}
