package criruntime

import (
	"context"
	"maps"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// RunSandbox implements [lifecycle.Runtime].
func (r *Runtime) RunSandbox(ctx context.Context, spec lifecycle.SandboxSpec) error {
	if err := r.checkSandbox(ctx, spec); err != nil {
		return err
	}
	paths, err := r.pathsOf(spec.Pod)
	if err != nil {
		return err
	}
	r.inventory.add(paths)
	if err := exactmode.MkdirAll(paths.logs, 0o755); err != nil {
		return err
	}
	markOwner(paths.logs, r.opts.RootDir)
	_, err = r.cri.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: r.sandboxConfig(spec, paths), RuntimeHandler: spec.Options.RuntimeHandler})
	return plain(err)
}

// StopSandbox implements [lifecycle.Runtime].
func (r *Runtime) StopSandbox(ctx context.Context, id nodekit.SandboxID) error {
	_, err := r.cri.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: string(id)})
	return unlessGone(err)
}

func (r *Runtime) sandboxConfig(spec lifecycle.SandboxSpec, paths podPaths) *runtimeapi.PodSandboxConfig {
	pod, options := spec.Pod, spec.Options
	config := &runtimeapi.PodSandboxConfig{
		Metadata:     &runtimeapi.PodSandboxMetadata{Name: pod.Name, Namespace: pod.Namespace, Uid: string(pod.UID), Attempt: spec.Attempt},
		LogDirectory: paths.logs,
		PortMappings: portMappings(pod),
		// The identifying labels come last, so that a pod can't pose as another.
		Labels:      merged(pod.Labels, podLabels(pod)),
		Annotations: merged(pod.Annotations, options.Annotations),
		Linux: &runtimeapi.LinuxPodSandboxConfig{
			CgroupParent:    options.CgroupParent,
			SecurityContext: sandboxSecurity(spec),
			Sysctls:         r.sysctls(pod),
			Resources:       criResources(options.Resources),
			Overhead:        criResources(options.Overhead),
		},
	}
	if !pod.Spec.HostNetwork {
		config.Hostname = options.Hostname
	}
	if dns := options.DNS; dns != nil {
		config.DnsConfig = &runtimeapi.DNSConfig{Servers: dns.Servers, Searches: dns.Searches, Options: dns.Options}
	}
	return config
}

func podLabels(pod *v1.Pod) map[string]string {
	return map[string]string{
		kubelettypes.KubernetesPodNameLabel:      pod.Name,
		kubelettypes.KubernetesPodNamespaceLabel: pod.Namespace,
		kubelettypes.KubernetesPodUIDLabel:       string(pod.UID),
	}
}

func merged(under, over map[string]string) map[string]string {
	all := make(map[string]string, len(under)+len(over))
	maps.Copy(all, under)
	maps.Copy(all, over)
	return all
}

func portMappings(pod *v1.Pod) []*runtimeapi.PortMapping {
	var mappings []*runtimeapi.PortMapping
	seen := map[v1.ContainerPort]bool{}
	for c := range podspec.All(pod) {
		if c.Kind != podspec.App && c.Kind != podspec.Sidecar {
			continue
		}
		for _, port := range c.Ports {
			if port.Name = ""; seen[port] {
				continue
			}
			seen[port] = true
			mappings = append(mappings, &runtimeapi.PortMapping{
				Protocol:      runtimeapi.Protocol(runtimeapi.Protocol_value[string(port.Protocol)]),
				ContainerPort: port.ContainerPort, HostPort: port.HostPort, HostIp: port.HostIP,
			})
		}
	}
	return mappings
}
