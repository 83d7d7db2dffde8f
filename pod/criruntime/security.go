package criruntime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

var readOnlyPaths = []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}

func podSecurity(pod *v1.Pod) *v1.PodSecurityContext {
	return cmp.Or(pod.Spec.SecurityContext, &v1.PodSecurityContext{})
}

func sandboxSecurity(spec lifecycle.SandboxSpec) *runtimeapi.LinuxSandboxSecurityContext {
	pod := spec.Pod
	wanted := podSecurity(pod)
	security := &runtimeapi.LinuxSandboxSecurityContext{
		NamespaceOptions:         namespaces(spec),
		SelinuxOptions:           seLinux(wanted.SELinuxOptions),
		RunAsUser:                optional(wanted.RunAsUser),
		SupplementalGroups:       supplementalGroups(spec),
		SupplementalGroupsPolicy: groupsPolicy(wanted),
		// The pod's own profile may forbid what the pause process needs.
		Seccomp: &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault},
	}
	if wanted.RunAsUser != nil { // CRI allows no group without a user.
		security.RunAsGroup = optional(wanted.RunAsGroup)
	}
	for c := range podspec.All(pod) {
		if c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false) {
			security.Privileged = true
		}
	}
	return security
}

// containerSecurity lays the container's security context over the pod's.
func (r *Runtime) containerSecurity(ctx context.Context, spec lifecycle.ContainerSpec) (*runtimeapi.LinuxContainerSecurityContext, error) {
	pod, c := spec.Sandbox.Pod, spec.Container
	shared, own := podSecurity(pod), cmp.Or(c.SecurityContext, &v1.SecurityContext{})
	security := &runtimeapi.LinuxContainerSecurityContext{
		NamespaceOptions:         namespaces(spec.Sandbox),
		Privileged:               ptr.Deref(own.Privileged, false),
		ReadonlyRootfs:           ptr.Deref(own.ReadOnlyRootFilesystem, false),
		NoNewPrivs:               !ptr.Deref(own.AllowPrivilegeEscalation, true),
		SelinuxOptions:           seLinux(cmp.Or(own.SELinuxOptions, shared.SELinuxOptions)),
		RunAsUser:                optional(cmp.Or(own.RunAsUser, shared.RunAsUser)),
		RunAsGroup:               optional(cmp.Or(own.RunAsGroup, shared.RunAsGroup)),
		SupplementalGroups:       supplementalGroups(spec.Sandbox),
		SupplementalGroupsPolicy: groupsPolicy(shared),
	}
	// Where the processes are the pod's or the host's, the target's are among those already.
	if spec.Target.ID != "" && security.NamespaceOptions.Pid == runtimeapi.NamespaceMode_CONTAINER {
		security.NamespaceOptions.Pid, security.NamespaceOptions.TargetId = runtimeapi.NamespaceMode_TARGET, spec.Target.ID
	}
	if own.Capabilities != nil {
		security.Capabilities = &runtimeapi.Capability{
			AddCapabilities: capabilities(own.Capabilities.Add), DropCapabilities: capabilities(own.Capabilities.Drop),
		}
	}
	if ptr.Deref(own.ProcMount, v1.DefaultProcMount) != v1.UnmaskedProcMount {
		security.MaskedPaths, security.ReadonlyPaths = r.host.maskedPaths, readOnlyPaths
	}
	var err error
	if security.Seccomp, err = r.seccomp(cmp.Or(own.SeccompProfile, shared.SeccompProfile)); err != nil {
		return nil, err
	}
	if security.Apparmor, err = r.appArmor(appArmorProfile(pod, c)); err != nil {
		return nil, err
	}

	explicitUser := security.RunAsUser != nil
	if !explicitUser {
		if err := r.useImageUser(ctx, spec, security); err != nil {
			return nil, err
		}
	}
	if ptr.Deref(cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot), false) {
		if err := checkNonRoot(security, explicitUser); err != nil {
			return nil, fmt.Errorf("%w (pod: \"%s_%s(%s)\", container: %s)", err, pod.Name, pod.Namespace, pod.UID, c.Name)
		}
	}
	return security, nil
}

// useImageUser names the image's user outright, which a runAsGroup needs.
func (r *Runtime) useImageUser(ctx context.Context, spec lifecycle.ContainerSpec, security *runtimeapi.LinuxContainerSecurityContext) error {
	image := spec.Options.Image
	if image.Ref == spec.Container.Image && image.User == "" { // No hook has looked the image up.
		response, err := r.client.ImageService().ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: image.Ref}})
		if err != nil {
			return plain(err)
		}
		if response.Image == nil {
			return fmt.Errorf("image %q is not present, and no hook pulled it", image.Ref)
		}
		if security.RunAsUser = response.Image.Uid; security.RunAsUser != nil {
			return nil
		}
		image.User = response.Image.Username
	}
	if uid, err := strconv.ParseInt(cmp.Or(image.User, "0"), 10, 64); err == nil {
		security.RunAsUser = optional(&uid)
	} else {
		security.RunAsUsername = image.User
	}
	return nil
}

func checkNonRoot(security *runtimeapi.LinuxContainerSecurityContext, explicitUser bool) error {
	const maxUID = 1<<31 - 1 // A larger one may wrap round to root.
	switch uid := security.RunAsUser.GetValue(); {
	case security.RunAsUser == nil:
		return fmt.Errorf("container has runAsNonRoot and image has non-numeric user (%s), cannot verify user is non-root", security.RunAsUsername)
	case uid < 0 || uid > maxUID:
		return fmt.Errorf("container has runAsNonRoot and user %d is out of range", uid)
	case uid != 0:
		return nil
	case explicitUser:
		return errors.New("container's runAsUser breaks non-root policy")
	default:
		return errors.New("container has runAsNonRoot and image will run as root")
	}
}

func namespaces(sandbox lifecycle.SandboxSpec) *runtimeapi.NamespaceOption {
	pod := sandbox.Pod
	options := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER} // The zero mode is POD.
	if pod.Spec.HostNetwork {
		options.Network = runtimeapi.NamespaceMode_NODE
	}
	if pod.Spec.HostIPC {
		options.Ipc = runtimeapi.NamespaceMode_NODE
	}
	if pod.Spec.HostPID {
		options.Pid = runtimeapi.NamespaceMode_NODE
	} else if ptr.Deref(pod.Spec.ShareProcessNamespace, false) {
		options.Pid = runtimeapi.NamespaceMode_POD
	}
	options.UsernsOptions = userNamespace(sandbox.Options.UserNamespace)
	return options
}

func supplementalGroups(spec lifecycle.SandboxSpec) (groups []int64) {
	wanted := podSecurity(spec.Pod)
	if wanted.FSGroup != nil {
		groups = append(groups, *wanted.FSGroup)
	}
	groups = append(groups, wanted.SupplementalGroups...)
	if spec.Options == nil {
		return groups
	}
	for _, group := range spec.Options.SupplementalGroups {
		if !slices.Contains(groups, group) {
			groups = append(groups, group)
		}
	}
	return groups
}

func groupsPolicy(wanted *v1.PodSecurityContext) runtimeapi.SupplementalGroupsPolicy {
	if ptr.Deref(wanted.SupplementalGroupsPolicy, "") == v1.SupplementalGroupsPolicyStrict {
		return runtimeapi.SupplementalGroupsPolicy_Strict
	}
	return runtimeapi.SupplementalGroupsPolicy_Merge
}

func (r *Runtime) seccomp(wanted *v1.SeccompProfile) (*runtimeapi.SecurityProfile, error) {
	switch {
	case wanted == nil && r.opts.SeccompDefault, wanted != nil && wanted.Type == v1.SeccompProfileTypeRuntimeDefault:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}, nil
	case wanted == nil, wanted.Type == v1.SeccompProfileTypeUnconfined:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined}, nil
	case wanted.Type != v1.SeccompProfileTypeLocalhost:
		return nil, fmt.Errorf("seccompProfile.type: %q is unknown", wanted.Type)
	}
	name := ptr.Deref(wanted.LocalhostProfile, "")
	if !filepath.IsLocal(name) {
		return nil, fmt.Errorf("seccompProfile.localhostProfile: %q is not a path below the seccomp directory", name)
	}
	return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: filepath.Join(r.opts.RootDir, "seccomp", name)}, nil
}

// appArmorProfile is the container's, else that of the deprecated annotation, else the pod's.
func appArmorProfile(pod *v1.Pod, c *v1.Container) *v1.AppArmorProfile {
	if c.SecurityContext != nil && c.SecurityContext.AppArmorProfile != nil {
		return c.SecurityContext.AppArmorProfile
	}
	annotation := pod.Annotations[v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix+c.Name]
	if name, ok := strings.CutPrefix(annotation, v1.DeprecatedAppArmorBetaProfileNamePrefix); ok {
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	}
	switch annotation {
	case "":
		return podSecurity(pod).AppArmorProfile
	case v1.DeprecatedAppArmorBetaProfileRuntimeDefault:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}
	case v1.DeprecatedAppArmorBetaProfileNameUnconfined:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeUnconfined}
	default:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileType(annotation)}
	}
}

// appArmor returns nil, which leaves the choice to the runtime, if no profile is wanted.
func (r *Runtime) appArmor(wanted *v1.AppArmorProfile) (*runtimeapi.SecurityProfile, error) {
	switch {
	case wanted == nil:
		return nil, nil
	case wanted.Type == v1.AppArmorProfileTypeUnconfined:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined}, nil
	case !r.host.appArmor:
		return nil, errors.New("appArmorProfile: AppArmor is not enabled on the host")
	case wanted.Type == v1.AppArmorProfileTypeRuntimeDefault:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}, nil
	case wanted.Type != v1.AppArmorProfileTypeLocalhost:
		return nil, fmt.Errorf("appArmorProfile.type: %q is unknown", wanted.Type)
	case strings.TrimSpace(ptr.Deref(wanted.LocalhostProfile, "")) == "":
		return nil, errors.New("appArmorProfile.localhostProfile: a name is required")
	default:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: *wanted.LocalhostProfile}, nil
	}
}

func seLinux(wanted *v1.SELinuxOptions) *runtimeapi.SELinuxOption {
	if wanted == nil {
		return nil
	}
	return &runtimeapi.SELinuxOption{User: wanted.User, Role: wanted.Role, Type: wanted.Type, Level: wanted.Level}
}

func capabilities(wanted []v1.Capability) []string {
	names := make([]string, len(wanted))
	for i, capability := range wanted {
		names[i] = string(capability)
	}
	return names
}

func optional(value *int64) *runtimeapi.Int64Value {
	if value == nil {
		return nil
	}
	return &runtimeapi.Int64Value{Value: *value}
}
