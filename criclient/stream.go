package criclient

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
)

// ExecURL has the runtime's streaming server expect an exec, and returns where. The
// error wraps [nodekit.ErrNotRunning] if the container is not running.
func (c *Client) ExecURL(ctx context.Context, r nodekit.StreamRequest) (string, error) {
	id, err := c.runningContainer(ctx, r)
	if err != nil {
		return "", err
	}
	reply, err := c.runtime.Exec(ctx, &runtimeapi.ExecRequest{
		ContainerId: id, Cmd: r.Command,
		Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Tty: r.TTY,
	})
	return reply.GetUrl(), err
}

// AttachURL is like [Client.ExecURL], for the container's own process.
func (c *Client) AttachURL(ctx context.Context, r nodekit.StreamRequest) (string, error) {
	id, err := c.runningContainer(ctx, r)
	if err != nil {
		return "", err
	}
	reply, err := c.runtime.Attach(ctx, &runtimeapi.AttachRequest{
		ContainerId: id,
		Stdin:       r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Tty: r.TTY,
	})
	return reply.GetUrl(), err
}

// PortForwardURL is like [Client.ExecURL], for the ports of the pod's sandbox.
func (c *Client) PortForwardURL(ctx context.Context, r nodekit.StreamRequest) (string, error) {
	failure := fmt.Errorf("pod %q: %w", r.Pod.Name, nodekit.ErrNotRunning)
	for sandbox, err := range c.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{
		State:         &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
		LabelSelector: map[string]string{kubelettypes.KubernetesPodUIDLabel: string(r.Pod.UID)},
	}) {
		if err != nil {
			failure = err
			continue
		}
		reply, err := c.runtime.PortForward(ctx, &runtimeapi.PortForwardRequest{PodSandboxId: sandbox.GetId(), Port: r.Ports})
		return reply.GetUrl(), err
	}
	return "", failure
}

func (c *Client) runningContainer(ctx context.Context, r nodekit.StreamRequest) (id string, err error) {
	for container, err := range c.Containers(ctx, &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
		LabelSelector: map[string]string{
			kubelettypes.KubernetesPodUIDLabel:        string(r.Pod.UID),
			kubelettypes.KubernetesContainerNameLabel: r.Container,
		},
	}) {
		return container.GetId(), err
	}
	return "", fmt.Errorf("container %q: %w", r.Container, nodekit.ErrNotRunning)
}
