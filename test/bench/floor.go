package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

// bare runs pods with the fewest CRI calls, and no API server, volumes or probes.
type bare struct {
	*run
	runtime *testbed.Runtime
}

func measureSinglesFloor(t *run) results {
	b := bare{t, testbed.NewRuntime(t, testbed.Containerd2)}
	var creates, deletes, jobs []time.Duration
	for i := range *repeats {
		t.pass()
		var sandbox, container string
		creates = append(creates, timed(func() { sandbox, container = b.start(idlePod(i), nil) }))
		settle()
		deletes = append(deletes, timed(func() { b.stop(sandbox, container) }))
		b.remove(sandbox)
	}
	for i := range jobRepeats() {
		t.pass()
		var sandbox, container string
		jobs = append(jobs, timed(func() {
			sandbox, container = b.start(jobPod(i), nil)
			b.waitExit(container)
		}))
		b.stop(sandbox, container)
		b.remove(sandbox)
	}
	t.pass()
	return results{
		createToReady: percentile(50, creates), createToReadyP99: percentile(99, creates),
		deleteToGone: percentile(50, deletes), deleteToGoneP99: percentile(99, deletes),
		initsAndJob: percentile(50, jobs),
	}
}

func measureCrowdFloor(t *run) results {
	b := bare{t, testbed.NewRuntime(t, testbed.Containerd2)}
	sandboxes := make([]string, *crowdSize)
	r := measureBurst(t, map[measure][]int{crowdRuntimeCPU: {b.runtime.PID()}}, func() []time.Duration {
		began, took := time.Now(), make([]time.Duration, *crowdSize)
		var starts sync.WaitGroup
		for i := range sandboxes {
			starts.Go(func() {
				sandboxes[i], _ = b.start(probedPod(i), nil)
				took[i] = time.Since(began)
			})
		}
		starts.Wait()
		return took
	})
	if *steadyTime > 0 {
		used := b.measureProbes(sandboxes)
		r[steadyCPU], r[steadyRuntimeCPU] = used[0], used[1]
	}
	return r
}

// measureProbes returns the millicores of this process and of the runtime, while
// all of a period's probes are made in one wake-up, without an HTTP library.
func (b bare) measureProbes(sandboxes []string) []float64 {
	port := probedPod(0).Spec.Containers[0].Ports[0].ContainerPort
	var addresses []string
	for _, id := range sandboxes {
		response, err := b.runtime.CRI.PodSandboxStatus(context.Background(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: id})
		b.must(err)
		address := net.JoinHostPort(response.Status.Network.Ip, fmt.Sprint(port))
		addresses = append(addresses, address, address) // readiness and liveness
	}
	ctx, stop := context.WithCancel(context.Background())
	var probing sync.WaitGroup
	defer probing.Wait()
	defer stop()
	probing.Go(func() {
		for tick := time.Tick(10 * time.Second); ; {
			select {
			case <-ctx.Done():
				return
			case <-tick:
			}
			for batch := range slices.Chunk(addresses, 64) {
				var gets sync.WaitGroup
				for _, address := range batch {
					gets.Go(func() { b.get(address) })
				}
				gets.Wait()
			}
		}
	})
	time.Sleep(*steadyTime / 4)
	return millicores(b.run, *steadyTime, os.Getpid(), b.runtime.PID())
}

func (b bare) get(address string) {
	conn, err := net.Dial("tcp", address)
	b.must(err)
	defer conn.Close()
	_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	b.must(err)
	_, err = io.Copy(io.Discard, conn)
	b.must(err)
}

func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

// start returns once the pod's last container has started. Unless pulled is nil, each
// container waits for a value from it.
func (b bare) start(pod *v1.Pod, pulled <-chan struct{}) (sandbox, container string) {
	ctx, cri := context.Background(), b.runtime.CRI
	config := &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: pod.Name, Namespace: "bench", Uid: pod.Name},
		Linux:    &runtimeapi.LinuxPodSandboxConfig{CgroupParent: path.Join(b.runtime.CgroupRoot, pod.Name)},
	}
	ran, err := cri.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: config})
	b.must(err)
	for i, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if followsInit := i > 0 && i <= len(pod.Spec.InitContainers); followsInit {
			b.waitExit(container)
		}
		if pulled != nil {
			<-pulled
		}
		created, err := cri.CreateContainer(ctx, &runtimeapi.CreateContainerRequest{PodSandboxId: ran.PodSandboxId, SandboxConfig: config, Config: &runtimeapi.ContainerConfig{
			Metadata: &runtimeapi.ContainerMetadata{Name: c.Name}, Image: &runtimeapi.ImageSpec{Image: c.Image}, Command: c.Command, Args: c.Args,
		}})
		b.must(err)
		container = created.ContainerId
		_, err = cri.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: container})
		b.must(err)
	}
	return ran.PodSandboxId, container
}

func (b bare) waitExit(container string) {
	for ; ; time.Sleep(2 * time.Millisecond) {
		response, err := b.runtime.CRI.ContainerStatus(context.Background(), &runtimeapi.ContainerStatusRequest{ContainerId: container})
		if b.must(err); response.Status.State == runtimeapi.ContainerState_CONTAINER_EXITED {
			return
		}
	}
}

func (b bare) stop(sandbox, container string) {
	_, err := b.runtime.CRI.StopContainer(context.Background(), &runtimeapi.StopContainerRequest{ContainerId: container, Timeout: 2})
	b.must(err)
	_, err = b.runtime.CRI.StopPodSandbox(context.Background(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox})
	b.must(err)
}

// remove is not timed, since an agent does it after the pod has gone.
func (b bare) remove(sandbox string) {
	_, err := b.runtime.CRI.RemovePodSandbox(context.Background(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox})
	b.must(err)
	settle()
}
