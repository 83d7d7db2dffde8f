package main

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// processesOnly is a hook that refuses what a plain process can't be given.
type processesOnly struct{}

func (processesOnly) HookName() string { return "processes-only" }

func (processesOnly) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	spec := &args.Pod.Spec
	if isSet(spec.SecurityContext) || isSet(spec.Resources) || spec.HostUsers != nil || spec.RuntimeClassName != nil {
		return refuse("spec: a process has no securityContext, resources, hostUsers or runtimeClassName")
	}
	for _, c := range slices.Concat(spec.InitContainers, spec.Containers) {
		if err := checkContainer(&c); err != nil {
			return err
		}
	}
	return nil
}

func checkContainer(c *v1.Container) error {
	switch {
	case len(c.Command) == 0:
		return refuse("container %s: command is required, as there is no image", c.Name)
	case isSet(c.SecurityContext) || len(c.Resources.Limits)+len(c.Resources.Claims)+len(c.VolumeDevices) > 0:
		return refuse("container %s: a process has no securityContext, limits, claims or volumeDevices", c.Name)
	}
	return nil
}

func isSet[T any](field *T) bool { return field != nil && !reflect.ValueOf(*field).IsZero() }

func refuse(format string, args ...any) error {
	return &nodekit.RefusalError{Reason: "Unsupported", Message: fmt.Sprintf(format, args...)}
}
