package source

import (
	"errors"
	"fmt"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/nodekit/nodekit/internal/podspec"
)

// maxReported keeps the message about a badly broken manifest readable.
const maxReported = 10

// validate checks, in a defaulted static pod, those of the API server's rules
// that a node relies on. What only a scheduler reads is left to the API server,
// which would refuse the mirror.
func validate(pod *v1.Pod) error {
	v := &validator{pod: pod, volumes: sets.New[string](), containers: sets.New[string](), hostPorts: sets.New[v1.ContainerPort]()}
	v.metadata(field.NewPath("metadata"))
	v.spec(field.NewPath("spec"))
	if len(v.errs) == 0 {
		return nil
	}
	var messages []string
	for _, err := range v.errs {
		messages = append(messages, err.Error())
	}
	slices.Sort(messages) // maps are walked in any order, and a repeat must look like one
	if more := len(messages) - maxReported; more > 0 {
		messages = append(messages[:maxReported], fmt.Sprintf("and %d more", more))
	}
	return errors.New(strings.Join(messages, "; "))
}

type validator struct {
	pod                 *v1.Pod
	volumes, containers sets.Set[string]
	hostPorts           sets.Set[v1.ContainerPort]
	errs                field.ErrorList
}

func (v *validator) add(errs ...*field.Error) { v.errs = append(v.errs, errs...) }

// check records that a value breaks a rule, unless ok.
func (v *validator) check(ok bool, at *field.Path, value any, rule string) {
	if !ok {
		v.add(field.Invalid(at, value, rule))
	}
}

// format records what one of package validation's functions found.
func (v *validator) format(at *field.Path, value any, problems []string) {
	v.check(len(problems) == 0, at, value, strings.Join(problems, ", "))
}

func (v *validator) require(present bool, at *field.Path) {
	if !present {
		v.add(field.Required(at, ""))
	}
}

func (v *validator) forbid(present bool, at *field.Path, why string) {
	if present {
		v.add(field.Forbidden(at, why))
	}
}

func (v *validator) noAPIObject(present bool, at *field.Path) {
	v.forbid(present, at, "a static pod can't refer to API objects")
}

func oneOf[T ~string](v *validator, at *field.Path, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		v.add(field.NotSupported(at, value, allowed))
	}
}

func unique[T comparable](v *validator, at *field.Path, value T, seen sets.Set[T]) {
	if seen.Has(value) {
		v.add(field.Duplicate(at, value))
	}
	seen.Insert(value)
}

// union checks that exactly one pointer field of a struct is set, and returns
// its name in the manifest.
func (v *validator) union(at *field.Path, members any) string {
	var set []string
	for member, value := range reflect.ValueOf(members).Fields() {
		if value.Kind() == reflect.Pointer && !value.IsNil() {
			name, _, _ := strings.Cut(member.Tag.Get("json"), ",")
			set = append(set, name)
		}
	}
	if len(set) != 1 {
		v.add(field.Invalid(at, strings.Join(set, ", "), "must have exactly one source or action"))
		return ""
	}
	return set[0]
}

func hasDotDot(p string) bool { return slices.Contains(strings.Split(p, "/"), "..") }

// localPath checks that a path stays below the directory that it is joined to.
func (v *validator) localPath(at *field.Path, p string) {
	v.check(!path.IsAbs(p) && !hasDotDot(p), at, p, "must be a relative path without '..'")
}

func (v *validator) ip(at *field.Path, address string) {
	v.add(validation.IsValidIPForLegacyField(at, address, true, nil)...)
}

// A UID names directories and cgroups, where '_' stands for '-' or separates fields.
var uidPattern = regexp.MustCompile(`^[0-9A-Za-z][-0-9A-Za-z]{0,63}$`)

func (v *validator) metadata(at *field.Path) {
	v.add(apivalidation.ValidateObjectMeta(&v.pod.ObjectMeta, true, apivalidation.NameIsDNSSubdomain, at)...)
	v.check(uidPattern.MatchString(string(v.pod.UID)), at.Child("uid"), v.pod.UID,
		"must be at most 64 letters, digits and dashes, and not begin with a dash")
}

func (v *validator) spec(at *field.Path) {
	spec := &v.pod.Spec
	v.noAPIObject(spec.ServiceAccountName != "", at.Child("serviceAccountName"))
	v.noAPIObject(len(spec.ImagePullSecrets) > 0, at.Child("imagePullSecrets"))
	v.noAPIObject(len(spec.ResourceClaims) > 0, at.Child("resourceClaims"))
	v.forbid(len(spec.EphemeralContainers) > 0, at.Child("ephemeralContainers"), "a static pod can't have any")
	v.require(len(spec.Containers) > 0, at.Child("containers"))
	oneOf(v, at.Child("restartPolicy"), spec.RestartPolicy, v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever)
	if seconds := spec.ActiveDeadlineSeconds; seconds != nil {
		v.check(*seconds > 0 && *seconds < 1<<31, at.Child("activeDeadlineSeconds"), *seconds, validation.InclusiveRangeError(1, 1<<31-1))
	}
	if spec.OS != nil {
		oneOf(v, at.Child("os", "name"), spec.OS.Name, v1.Linux, v1.Windows)
	}
	if name := spec.RuntimeClassName; name != nil {
		v.format(at.Child("runtimeClassName"), *name, validation.IsDNS1123Subdomain(*name))
	}
	v.hostNames(at)
	v.dns(at)
	v.podSecurity(at)
	for i := range spec.Volumes {
		v.volume(at.Child("volumes").Index(i), &spec.Volumes[i])
	}
	for c := range podspec.All(v.pod) {
		v.container(at.Child(c.Kind.Field()).Index(c.Index), c)
	}
	v.podResources(at)
}

func (v *validator) hostNames(at *field.Path) {
	spec := &v.pod.Spec
	if spec.Hostname != "" {
		v.format(at.Child("hostname"), spec.Hostname, validation.IsDNS1123Label(spec.Hostname))
	}
	if spec.Subdomain != "" {
		v.format(at.Child("subdomain"), spec.Subdomain, validation.IsDNS1123Label(spec.Subdomain))
	}
	if name := spec.HostnameOverride; name != nil {
		v.format(at.Child("hostnameOverride"), *name, validation.IsDNS1123Subdomain(*name))
		v.check(len(*name) <= 64, at.Child("hostnameOverride"), *name, validation.MaxLenError(64))
	}
	for i, alias := range spec.HostAliases {
		at := at.Child("hostAliases").Index(i)
		v.ip(at.Child("ip"), alias.IP)
		for j, name := range alias.Hostnames {
			v.format(at.Child("hostnames").Index(j), name, validation.IsDNS1123Subdomain(name))
		}
	}
}

func (v *validator) dns(at *field.Path) {
	policy, config := v.pod.Spec.DNSPolicy, v.pod.Spec.DNSConfig
	oneOf(v, at.Child("dnsPolicy"), policy, v1.DNSClusterFirst, v1.DNSClusterFirstWithHostNet, v1.DNSDefault, v1.DNSNone)
	at = at.Child("dnsConfig")
	fill(&config, &v1.PodDNSConfig{})
	v.require(policy != v1.DNSNone || len(config.Nameservers) > 0, at.Child("nameservers"))
	for i, server := range config.Nameservers {
		v.ip(at.Child("nameservers").Index(i), server)
	}
	for i, search := range config.Searches {
		if search != "." {
			v.format(at.Child("searches").Index(i), search, validation.IsDNS1123SubdomainWithUnderscore(strings.TrimSuffix(search, ".")))
		}
	}
	for i, option := range config.Options {
		v.require(option.Name != "", at.Child("options").Index(i).Child("name"))
	}
}
