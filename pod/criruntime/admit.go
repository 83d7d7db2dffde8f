package criruntime

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// AdmitPod implements [nodekit.Admitter]. It refuses a pod that sets a forbidden
// sysctl, or whose AppArmor profile or group policy can't be enforced here.
func (r *Runtime) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	pod := args.Pod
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
	if groupsPolicy(podSecurity(pod)) != runtimeapi.SupplementalGroupsPolicy_Strict {
		return nil
	}
	// A runtime that doesn't know the policy would add the image's groups all the same.
	status, err := r.cri.Status(ctx, &runtimeapi.StatusRequest{})
	if err != nil || status.GetFeatures().GetSupplementalGroupsPolicy() {
		return plain(err)
	}
	return &nodekit.RefusalError{
		Reason:  "SupplementalGroupsPolicyNotSupported",
		Message: "spec.securityContext.supplementalGroupsPolicy: the runtime does not support Strict",
	}
}
