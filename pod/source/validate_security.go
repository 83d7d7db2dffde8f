package source

import (
	"regexp"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

var sysctlPattern = regexp.MustCompile(`^([a-z0-9]([-_a-z0-9]*[a-z0-9])?[./])*[a-z0-9]([-_a-z0-9]*[a-z0-9])?$`)

func (v *validator) podSecurity(at *field.Path) {
	spec := &v.pod.Spec
	v.forbid(spec.HostPID && ptr.Deref(spec.ShareProcessNamespace, false), at.Child("shareProcessNamespace"), "can't be set together with hostPID")
	v.forbid(!ptr.Deref(spec.HostUsers, true) && (spec.HostPID || spec.HostIPC), at.Child("hostUsers"), "can't be false with hostPID or hostIPC")

	at = at.Child("securityContext")
	security := spec.SecurityContext
	v.id(at.Child("runAsUser"), security.RunAsUser)
	v.id(at.Child("runAsGroup"), security.RunAsGroup)
	v.id(at.Child("fsGroup"), security.FSGroup)
	for i, group := range security.SupplementalGroups {
		v.id(at.Child("supplementalGroups").Index(i), &group)
	}
	if policy := security.SupplementalGroupsPolicy; policy != nil {
		oneOf(v, at.Child("supplementalGroupsPolicy"), *policy, v1.SupplementalGroupsPolicyMerge, v1.SupplementalGroupsPolicyStrict)
	}
	if policy := security.FSGroupChangePolicy; policy != nil {
		oneOf(v, at.Child("fsGroupChangePolicy"), *policy, v1.FSGroupChangeAlways, v1.FSGroupChangeOnRootMismatch)
	}
	for i, sysctl := range security.Sysctls {
		v.check(sysctlPattern.MatchString(sysctl.Name), at.Child("sysctls").Index(i).Child("name"), sysctl.Name, "must be the name of a sysctl")
	}
	v.profiles(at, security.SeccompProfile, security.AppArmorProfile)
}

func (v *validator) containerSecurity(at *field.Path, security *v1.SecurityContext) {
	if security == nil {
		return
	}
	v.id(at.Child("runAsUser"), security.RunAsUser)
	v.id(at.Child("runAsGroup"), security.RunAsGroup)
	v.forbid(isPrivileged(security) && !ptr.Deref(security.AllowPrivilegeEscalation, true),
		at.Child("allowPrivilegeEscalation"), "can't be false in a privileged container")
	if mount := security.ProcMount; mount != nil {
		oneOf(v, at.Child("procMount"), *mount, v1.DefaultProcMount, v1.UnmaskedProcMount)
		v.forbid(*mount == v1.UnmaskedProcMount && ptr.Deref(v.pod.Spec.HostUsers, true), at.Child("procMount"), "Unmasked needs hostUsers: false")
	}
	v.profiles(at, security.SeccompProfile, security.AppArmorProfile)
}

func isPrivileged(security *v1.SecurityContext) bool {
	return security != nil && ptr.Deref(security.Privileged, false)
}

func (v *validator) id(at *field.Path, id *int64) {
	if id != nil {
		v.format(at, *id, validation.IsValidUserID(*id))
	}
}

func (v *validator) profiles(at *field.Path, seccomp *v1.SeccompProfile, appArmor *v1.AppArmorProfile) {
	if seccomp != nil {
		v.profile(at.Child("seccompProfile"), string(seccomp.Type), seccomp.LocalhostProfile)
		v.localPath(at.Child("seccompProfile", "localhostProfile"), ptr.Deref(seccomp.LocalhostProfile, ""))
	}
	if appArmor != nil {
		v.profile(at.Child("appArmorProfile"), string(appArmor.Type), appArmor.LocalhostProfile)
	}
}

func (v *validator) profile(at *field.Path, kind string, localhost *string) {
	oneOf(v, at.Child("type"), kind, "RuntimeDefault", "Localhost", "Unconfined")
	if kind == "Localhost" {
		v.require(ptr.Deref(localhost, "") != "", at.Child("localhostProfile"))
	} else {
		v.forbid(localhost != nil, at.Child("localhostProfile"), "needs type Localhost")
	}
}
