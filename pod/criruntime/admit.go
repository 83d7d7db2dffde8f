package criruntime

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// AdmitPod implements [nodekit.Admitter]. It refuses a pod that sets a forbidden
// sysctl, or whose user namespace, AppArmor profile, group policy or mount options can't be enforced here.
func (r *Runtime) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	pod := args.Pod
	if wantsUserNamespace(pod) && !r.opts.UserNamespaces {
		return &nodekit.RefusalError{Reason: "Unsupported", Message: "spec.hostUsers: this node has no user namespaces"}
	}
	for i, s := range podSecurity(pod).Sysctls {
		if err := r.checkSysctl(pod, s.Name); err != nil {
			return &nodekit.RefusalError{Reason: "SysctlForbidden", Message: fmt.Sprintf("forbidden sysctl: %v (spec.securityContext.sysctls[%d])", err, i)}
		}
	}
	for c := range podspec.All(pod) {
		if _, err := r.appArmor(appArmorProfile(pod, c.Container)); err != nil {
			return &nodekit.RefusalError{Reason: "AppArmor", Message: fmt.Sprintf("Cannot enforce AppArmor for container %s: %v", c.Name, err)}
		}
	}
	return r.checkFeatures(ctx, pod)
}

// checkFeatures refuses a pod with a field that the runtime doesn't know, and so would ignore.
func (r *Runtime) checkFeatures(ctx context.Context, pod *v1.Pod) error {
	strictGroups := groupsPolicy(podSecurity(pod)) == runtimeapi.SupplementalGroupsPolicy_Strict
	ownUsersOnHostNetwork := wantsUserNamespace(pod) && pod.Spec.HostNetwork
	mountOptions := firstBindMountOptions(pod)
	if !strictGroups && !ownUsersOnHostNetwork && mountOptions == "" {
		return nil
	}
	status, err := r.cri.Status(ctx, &runtimeapi.StatusRequest{})
	switch features := status.GetFeatures(); {
	case err != nil:
		return plain(err)
	case strictGroups && !features.GetSupplementalGroupsPolicy():
		return &nodekit.RefusalError{
			Reason:  "SupplementalGroupsPolicyNotSupported",
			Message: "spec.securityContext.supplementalGroupsPolicy: the runtime does not support Strict",
		}
	case ownUsersOnHostNetwork && !features.GetUserNamespacesHostNetwork():
		return &nodekit.RefusalError{Reason: "Unsupported", Message: "spec.hostUsers: the runtime does not support user namespaces with hostNetwork"}
	case mountOptions != "" && !features.GetMountOptions():
		return &nodekit.RefusalError{Reason: "Unsupported", Message: mountOptions + ": the runtime does not support mount options"}
	default:
		return nil
	}
}

// firstBindMountOptions returns the path of the first such field that is set, or "".
func firstBindMountOptions(pod *v1.Pod) string {
	for c := range podspec.All(pod) {
		// One that is added later must not keep the pod's own containers from restarting.
		if c.Kind == podspec.Ephemeral {
			continue
		}
		for i, mount := range c.VolumeMounts {
			if len(mount.BindMountOptions) > 0 {
				return fmt.Sprintf("spec.%s[%d].volumeMounts[%d].bindMountOptions", c.Kind.Field(), c.Index, i)
			}
		}
	}
	return ""
}

// checkSandbox returns an error if a sandbox would isolate its pod less than the spec
// asks. The runtime need not be among the hooks, and a hook that it relies on may be missing.
func (r *Runtime) checkSandbox(ctx context.Context, spec lifecycle.SandboxSpec) error {
	if err := r.AdmitPod(ctx, nodekit.AdmitArgs{Pod: spec.Pod}); err != nil {
		return err
	}
	if ptr.Deref(spec.Pod.Spec.RuntimeClassName, "") != "" && spec.Options.RuntimeHandler == "" {
		return errors.New("spec.runtimeClassName: no hook has looked up its handler")
	}
	return r.checkUserNamespace(ctx, spec)
}

// serviceAccountDir is mounted in nearly every pod, whether or not its author wants it.
const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// checkProvided returns an error if a container would lack a volume, a device or its
// variables, because no hook provides those. What it wrote to a volume would be lost.
func checkProvided(c *v1.Container, options *nodekit.ContainerOptions) error {
	for i, wanted := range c.VolumeMounts {
		provides := func(m nodekit.Mount) bool { return samePath(m.ContainerPath, wanted.MountPath) }
		// A subPath may name an optional key.
		optional := wanted.MountPath == serviceAccountDir || wanted.SubPath != "" || wanted.SubPathExpr != ""
		if !optional && !slices.ContainsFunc(options.Mounts, provides) {
			return fmt.Errorf("volumeMounts[%d]: no hook has provided %s", i, wanted.MountPath)
		}
	}
	for i, wanted := range c.VolumeDevices {
		provides := func(d nodekit.Device) bool { return samePath(d.ContainerPath, wanted.DevicePath) }
		if !slices.ContainsFunc(options.Devices, provides) {
			return fmt.Errorf("volumeDevices[%d]: no hook has provided %s", i, wanted.DevicePath)
		}
	}
	hasValue := func(variable v1.EnvVar) bool { return variable.Value != "" }
	if i := slices.IndexFunc(c.Env, hasValue); i >= 0 && len(options.Env) == 0 {
		return fmt.Errorf("env[%d]: no hook has set %s", i, c.Env[i].Name)
	}
	return nil
}

func samePath(a, b string) bool { return path.Join("/", a) == path.Join("/", b) }
