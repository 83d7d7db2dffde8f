package criruntime

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/bindoption"
	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// The kubelet's annotations on containers.
const (
	hashAnnotation          = "io.kubernetes.container.hash"
	restartCountAnnotation  = "io.kubernetes.container.restartCount"
	messagePathAnnotation   = "io.kubernetes.container.terminationMessagePath"
	messagePolicyAnnotation = "io.kubernetes.container.terminationMessagePolicy"
	preStopAnnotation       = "io.kubernetes.container.preStopHandler"
	portsAnnotation         = "io.kubernetes.container.ports"
	graceAnnotation         = "io.kubernetes.pod.terminationGracePeriod"
)

// CreateContainer implements [lifecycle.Runtime].
func (r *Runtime) CreateContainer(ctx context.Context, spec lifecycle.ContainerSpec) (nodekit.ContainerID, error) {
	runtimeName, err := r.runtimeName(ctx)
	if err != nil {
		return nodekit.ContainerID{}, err
	}
	request, files, err := r.createRequest(ctx, spec)
	if err != nil {
		return nodekit.ContainerID{}, &nodekit.WaitError{Reason: "CreateContainerConfigError", Err: err}
	}
	response, err := r.cri.CreateContainer(ctx, request)
	if err != nil {
		return nodekit.ContainerID{}, plain(err)
	}
	link := files.link(response.ContainerId)
	r.inventory.add(files.pod, link)
	r.mu.Lock()
	r.unstarted[response.ContainerId] = link
	r.mu.Unlock()
	return nodekit.ContainerID{Runtime: runtimeName, ID: response.ContainerId}, nil
}

// createRequest describes a container, and makes the files that it needs.
func (r *Runtime) createRequest(ctx context.Context, spec lifecycle.ContainerSpec) (*runtimeapi.CreateContainerRequest, instancePaths, error) {
	pod, c, options := spec.Sandbox.Pod, spec.Container, spec.Options
	if err := cmp.Or(r.checkSandbox(ctx, spec.Sandbox), checkProvided(c, options), checkProcess(options)); err != nil {
		return nil, instancePaths{}, err
	}
	paths, err := r.pathsOf(pod)
	if err != nil {
		return nil, instancePaths{}, err
	}
	files, ok := paths.instance(c.Name, spec.RestartCount)
	if !ok {
		return nil, files, fmt.Errorf("container name %q can't be a file name", c.Name)
	}
	if spec.RestartCount == 0 {
		files.restartCount = files.loggedInstances()
	}
	security, err := r.containerSecurity(ctx, spec)
	if err != nil {
		return nil, files, err
	}
	mounts, err := r.mounts(ctx, spec)
	if err != nil {
		return nil, files, err
	}
	if err := exactmode.MkdirAll(files.logDir(), 0o755); err != nil {
		return nil, files, err
	}
	if c.TerminationMessagePath != "" {
		if err := makeMessageFile(files.message()); err != nil {
			return nil, files, err
		}
		mounts = append(mounts, &runtimeapi.Mount{ContainerPath: c.TerminationMessagePath, HostPath: files.message(), SelinuxRelabel: r.host.seLinux})
	}
	// With these, the runtime shows files under their owners' IDs, and nothing is chowned.
	if ids := spec.Sandbox.Options.UserNamespace; ids != nil {
		for _, mount := range mounts {
			mount.UidMappings = idMappings(ids.UIDs)
			mount.GidMappings = idMappings(ids.GIDs)
		}
	}

	config := &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: c.Name, Attempt: uint32(files.restartCount)},
		Image:    &runtimeapi.ImageSpec{Image: options.Image.Ref, UserSpecifiedImage: c.Image},
		Command:  options.Command, Args: options.Args, WorkingDir: c.WorkingDir,
		Mounts:      mounts,
		Labels:      merged(podLabels(pod), map[string]string{kubelettypes.KubernetesContainerNameLabel: c.Name}),
		Annotations: merged(options.Annotations, containerAnnotations(pod, c, files.restartCount)),
		LogPath:     files.relativeLog(),
		Stdin:       c.Stdin, StdinOnce: c.StdinOnce, Tty: c.TTY,
		Linux:      &runtimeapi.LinuxContainerConfig{Resources: criResources(&options.Cgroup), SecurityContext: security},
		StopSignal: stopSignal(c),
	}
	for _, env := range options.Env {
		config.Envs = append(config.Envs, &runtimeapi.KeyValue{Key: env.Name, Value: []byte(env.Value)})
	}
	for _, d := range options.Devices {
		config.Devices = append(config.Devices, &runtimeapi.Device{ContainerPath: d.ContainerPath, HostPath: d.HostPath, Permissions: d.Permissions})
	}
	for _, name := range options.CDIDevices {
		config.CDIDevices = append(config.CDIDevices, &runtimeapi.CDIDevice{Name: name})
	}
	return &runtimeapi.CreateContainerRequest{
		PodSandboxId: string(spec.SandboxID), Config: config, SandboxConfig: r.sandboxConfig(spec.Sandbox, paths),
	}, files, nil
}

// containerAnnotations let a kubelet adopt the container, and stop it without its spec.
// imageAnnotation alone is not the kubelet's.
func containerAnnotations(pod *v1.Pod, c *v1.Container, restartCount int32) map[string]string {
	annotations := map[string]string{
		hashAnnotation:          strconv.FormatUint(uint64(nodekit.ContainerHash(c)), 16),
		restartCountAnnotation:  strconv.Itoa(int(restartCount)),
		messagePathAnnotation:   c.TerminationMessagePath,
		messagePolicyAnnotation: string(c.TerminationMessagePolicy),
		imageAnnotation:         c.Image,
	}
	if grace := pod.Spec.TerminationGracePeriodSeconds; grace != nil {
		annotations[graceAnnotation] = strconv.FormatInt(*grace, 10)
	}
	// API types always encode.
	if c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
		encoded, _ := json.Marshal(c.Lifecycle.PreStop)
		annotations[preStopAnnotation] = string(encoded)
	}
	if len(c.Ports) > 0 {
		encoded, _ := json.Marshal(c.Ports)
		annotations[portsAnnotation] = string(encoded)
	}
	return annotations
}

func (r *Runtime) mounts(ctx context.Context, spec lifecycle.ContainerSpec) ([]*runtimeapi.Mount, error) {
	if err := r.checkMounts(ctx, spec); err != nil {
		return nil, err
	}
	mounts := make([]*runtimeapi.Mount, 0, len(spec.Options.Mounts)+1)
	for _, m := range spec.Options.Mounts {
		mount := &runtimeapi.Mount{
			ContainerPath: m.ContainerPath, HostPath: m.HostPath, ImageSubPath: m.ImageSubPath,
			Readonly: m.ReadOnly, RecursiveReadOnly: m.RecursiveReadOnly, SelinuxRelabel: m.SELinuxRelabel && r.host.seLinux,
			MountOptions: bindoption.Words(m),
		}
		if m.Image != "" {
			annotations := merged(spec.Sandbox.Pod.Annotations, spec.Sandbox.Options.Annotations)
			mount.Image = &runtimeapi.ImageSpec{Image: m.Image, UserSpecifiedImage: m.ImageName, Annotations: annotations}
		}
		switch m.Propagation {
		case v1.MountPropagationHostToContainer:
			mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER
		case v1.MountPropagationBidirectional:
			mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL
		default:
		}
		mounts = append(mounts, mount)
	}
	return mounts, nil
}

// checkMounts refuses what the runtime would ignore, leaving submounts writable or files executable.
func (r *Runtime) checkMounts(ctx context.Context, spec lifecycle.ContainerSpec) error {
	mounts := spec.Options.Mounts
	if i := slices.IndexFunc(mounts, func(m nodekit.Mount) bool { return m.RecursiveReadOnly }); i >= 0 {
		supported, err := r.recursiveReadOnly(ctx, spec.Sandbox.Options.RuntimeHandler)
		if err != nil {
			return err
		}
		if !supported {
			return fmt.Errorf("volumeMounts: %s asks for recursiveReadOnly, which the runtime does not support", mounts[i].ContainerPath)
		}
	}
	if i := slices.IndexFunc(mounts, func(m nodekit.Mount) bool { return len(bindoption.Words(m)) > 0 }); i >= 0 {
		status, err := r.cri.Status(ctx, &runtimeapi.StatusRequest{})
		if err != nil {
			return plain(err)
		}
		if !status.GetFeatures().GetMountOptions() {
			return fmt.Errorf("volumeMounts: %s asks for bindMountOptions, which the runtime does not support", mounts[i].ContainerPath)
		}
	}
	return nil
}

// recursiveReadOnly asks whether a runtime handler, or with "" the default one, can
// make mounts recursively read-only. Observations go by the last answer.
func (r *Runtime) recursiveReadOnly(ctx context.Context, handler string) (bool, error) {
	features, err := r.handlerFeatures(ctx, handler)
	if err != nil {
		return false, err
	}
	can := features.GetRecursiveReadOnlyMounts()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.recursiveHandlers[handler] = can
	return can, nil
}

// handlerFeatures returns nil for a handler that the runtime doesn't describe.
func (r *Runtime) handlerFeatures(ctx context.Context, handler string) (*runtimeapi.RuntimeHandlerFeatures, error) {
	status, err := r.cri.Status(ctx, &runtimeapi.StatusRequest{})
	for _, h := range status.GetRuntimeHandlers() {
		if h.Name == handler {
			return h.Features, nil
		}
	}
	return nil, plain(err)
}

var signalSpelling = strings.NewReplacer("+", "PLUS", "-", "MINUS")

func stopSignal(c *v1.Container) runtimeapi.Signal {
	if c.Lifecycle == nil || c.Lifecycle.StopSignal == nil {
		return runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT
	}
	return runtimeapi.Signal(runtimeapi.Signal_value["SIGNAL_"+signalSpelling.Replace(string(*c.Lifecycle.StopSignal))])
}

var apiSignalSpelling = strings.NewReplacer("SIGNAL_", "", "PLUS", "+", "MINUS", "-")

// signalOf is the inverse of stopSignal.
func signalOf(signal runtimeapi.Signal) *v1.Signal {
	name, isKnown := runtimeapi.Signal_name[int32(signal)]
	if !isKnown || signal == runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT {
		return nil
	}
	return new(v1.Signal(apiSignalSpelling.Replace(name)))
}

// StartContainer implements [lifecycle.Runtime].
func (r *Runtime) StartContainer(ctx context.Context, id nodekit.ContainerID) error {
	end, err := r.turns.take(ctx, id.ID)
	if err != nil {
		return err
	}
	defer end()
	r.mu.Lock()
	link, ok := r.unstarted[id.ID]
	delete(r.unstarted, id.ID)
	r.mu.Unlock()
	if _, err := r.cri.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: id.ID}); err != nil {
		return plain(err)
	}
	if ok {
		if err := link.make(); err != nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not link a container's log for log shippers")
		}
	}
	return nil
}

// StopContainer implements [lifecycle.Runtime].
func (r *Runtime) StopContainer(ctx context.Context, id nodekit.ContainerID, grace time.Duration) error {
	_, err := r.cri.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id.ID, Timeout: wholeSeconds(grace)})
	return unlessGone(err)
}
