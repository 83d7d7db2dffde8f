package source

import (
	"math"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	resourcehelper "k8s.io/component-helpers/resource"
)

func isStandardResource(name v1.ResourceName) bool {
	return name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage
}

func (v *validator) resources(at *field.Path, r *v1.ResourceRequirements) {
	v.noAPIObject(len(r.Claims) > 0, at.Child("claims"))
	before := len(v.errs)
	v.resourceList(at.Child("limits"), r.Limits)
	v.resourceList(at.Child("requests"), r.Requests)
	if len(v.errs) > before {
		return
	}
	for name, request := range r.Requests {
		at := at.Child("requests").Key(string(name))
		if limit, limited := r.Limits[name]; isStandardResource(name) {
			v.check(!limited || request.Cmp(limit) <= 0, at, request.String(), "must not exceed the limit of "+limit.String())
		} else {
			v.check(limited && request.Cmp(limit) == 0, at, request.String(), "must have an equal limit, since it can't be overcommitted")
		}
	}
}

func (v *validator) resourceList(at *field.Path, list v1.ResourceList) {
	for name, amount := range list {
		at := at.Key(string(name))
		if !v.quantity(at, amount) {
			continue
		}
		switch {
		case isStandardResource(name):
		case isHugePages(name):
			size, err := resource.ParseQuantity(strings.TrimPrefix(string(name), v1.ResourceHugePagesPrefix))
			v.check(err == nil && size.Value() > 0 && amount.Value()%size.Value() == 0,
				at, amount.String(), "must be a whole number of pages of a valid size")
		case strings.Contains(string(name), "/"):
			v.format(at, name, validation.IsQualifiedName(string(name)))
			v.check(amount.MilliValue()%1000 == 0, at, amount.String(), "must be a whole number")
		default:
			v.add(field.Invalid(at, name, "must be cpu, memory, ephemeral-storage, hugepages-<size> or <domain>/<name>"))
		}
	}
}

// quantity checks that an amount can be counted in an int64.
func (v *validator) quantity(at *field.Path, amount resource.Quantity) bool {
	inRange := amount.Sign() > 0 && amount.AsApproximateFloat64() < math.MaxInt64
	ok := inRange || amount.IsZero()
	if !ok {
		v.add(field.Invalid(at, amount.String(), "must be at least 0 and less than 8Ei"))
	}
	return ok
}

func (v *validator) podResources(at *field.Path) {
	v.resourceList(at.Child("overhead"), v.pod.Spec.Overhead)
	own := v.pod.Spec.Resources
	if own == nil {
		return
	}
	v.resources(at.Child("resources"), own)
	if len(v.errs) > 0 {
		return
	}
	sums := resourcehelper.AggregateContainerRequests(v.pod, resourcehelper.PodResourcesOptions{})
	for name, request := range own.Requests {
		sum := sums[name]
		v.check(request.Cmp(sum) >= 0, at.Child("resources", "requests").Key(string(name)), request.String(),
			"must cover the containers' requests of "+sum.String())
	}
	for kind, list := range map[string]v1.ResourceList{"requests": own.Requests, "limits": own.Limits} {
		for name := range list {
			v.forbid(!resourcehelper.IsSupportedPodLevelResource(name), at.Child("resources", kind).Key(string(name)),
				"only cpu, memory and huge pages can be set for a whole pod")
		}
	}
	for i, c := range v.pod.Spec.Containers {
		for name, limit := range c.Resources.Limits {
			podLimit, limited := own.Limits[name]
			v.check(!limited || limit.Cmp(podLimit) <= 0, at.Child("containers").Index(i).Child("resources", "limits").Key(string(name)),
				limit.String(), "must not exceed the pod's limit of "+podLimit.String())
		}
	}
}

func (v *validator) resourceRef(at *field.Path, ref *v1.ResourceFieldSelector) {
	if ref == nil {
		return
	}
	kind, name, _ := strings.Cut(ref.Resource, ".")
	known := isStandardResource(v1.ResourceName(name)) || isHugePages(v1.ResourceName(name))
	v.check(known && (kind == "requests" || kind == "limits"), at.Child("resource"), ref.Resource,
		"must be requests.<name> or limits.<name>, for cpu, memory, ephemeral-storage or hugepages-<size>")
	v.quantity(at.Child("divisor"), ref.Divisor)
}
