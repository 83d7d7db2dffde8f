package env

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/downward"
	"github.com/nodekit/nodekit/internal/expand"
)

// Inputs are what a container's variables depend on, besides its pod. Any may
// be left out.
type Inputs struct {
	Objects Objects
	// PodIPs and HostIPs each have the node's primary family first.
	PodIPs, HostIPs []netip.Addr
	// Allocatable is the node's. It stands in for limits that a container lacks.
	Allocatable v1.ResourceList
	// OpenFile opens a file in one of the pod's volumes, for fileKeyRef. The path and the
	// files are the pod's to choose, so it must neither leave the volume nor block.
	OpenFile func(volume, path string) (io.ReadCloser, error)
}

// Process is how a container's process is to be started.
type Process struct {
	// Env has each name once: envFrom, then env, then the Services' variables.
	// It may hold secrets.
	Env []nodekit.EnvVar
	// Command and Args are the container's, with references expanded.
	Command, Args []string
	// AwaitingIP names the variables that can't be known until the pod or the
	// host has an address, because they select one or refer to a variable that
	// does. They are absent from Env, and references to them are left unexpanded.
	AwaitingIP []string
}

// Resolve works out the variables and the command line of one of a pod's
// containers, as the kubelet does.
func Resolve(ctx context.Context, pod *v1.Pod, container *v1.Container, inputs Inputs) (Process, error) {
	if inputs.Objects == nil {
		inputs.Objects = Listers{}
	}
	r := &resolver{Inputs: inputs, pod: pod, container: container, variables: map[string]variable{}, read: map[object]map[string]string{}, files: map[volumeFile]string{}}

	var err error
	if r.services, err = serviceVariables(ctx, inputs.Objects, pod); err != nil {
		return Process{}, err
	}
	for i, from := range container.EnvFrom {
		if err := r.defineAll(ctx, from); err != nil {
			return Process{}, fmt.Errorf("%w (envFrom[%d])", err, i)
		}
	}
	for _, spec := range container.Env {
		if err := r.defineOne(ctx, spec); err != nil {
			return Process{}, fmt.Errorf("%w (env %q)", err, spec.Name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.services)) {
		if _, defined := r.variables[name]; !defined {
			if err := r.define(name, variable{value: r.services[name]}); err != nil {
				return Process{}, fmt.Errorf("spec.enableServiceLinks: %w", err)
			}
		}
	}

	var process Process
	for _, name := range r.order {
		if v := r.variables[name]; v.awaitingIP {
			process.AwaitingIP = append(process.AwaitingIP, name)
		} else {
			process.Env = append(process.Env, nodekit.EnvVar{Name: name, Value: v.value})
		}
	}
	if process.Command, err = r.expandAll("command", container.Command); err != nil {
		return Process{}, err
	}
	if process.Args, err = r.expandAll("args", container.Args); err != nil {
		return Process{}, err
	}
	return process, nil
}

// resolver is the state of one call of Resolve.
type resolver struct {
	Inputs
	pod       *v1.Pod
	container *v1.Container
	services  map[string]string

	variables map[string]variable
	order     []string
	size      int
	// read has each object's data, so that all variables see one version of it.
	read  map[object]map[string]string
	files map[volumeFile]string
}

type variable struct {
	value      string
	awaitingIP bool
}

// object names a ConfigMap or a Secret of the pod's namespace.
type object struct {
	kind objectKind
	name string
}

type objectKind string

const (
	configMap objectKind = "ConfigMap"
	secret    objectKind = "Secret"
)

func (r *resolver) define(name string, v variable) error {
	// Runtimes refuse these too, but some quote the value in their error.
	if strings.ContainsRune(v.value, 0) {
		return fmt.Errorf("the value of %q has a NUL byte", name)
	}
	if name == "" || strings.ContainsAny(name, "=\x00") {
		return fmt.Errorf("%q can't be the name of a variable", name)
	}
	if _, defined := r.variables[name]; !defined {
		r.order = append(r.order, name)
	}
	r.variables[name] = v
	return r.count(len(name) + len(v.value))
}

func (r *resolver) count(bytes int) error {
	if r.size += bytes; r.size > expand.Limit {
		return fmt.Errorf("the container's environment %w", expand.ErrTooLarge)
	}
	return nil
}

func (r *resolver) defineAll(ctx context.Context, from v1.EnvFromSource) error {
	var data map[string]string
	var err error
	switch {
	case from.ConfigMapRef != nil:
		data, err = r.data(ctx, object{configMap, from.ConfigMapRef.Name}, from.ConfigMapRef.Optional)
	case from.SecretRef != nil:
		data, err = r.data(ctx, object{secret, from.SecretRef.Name}, from.SecretRef.Optional)
	}
	if err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(data)) {
		if err := r.define(from.Prefix+key, variable{value: data[key]}); err != nil {
			return err
		}
	}
	return nil
}

func (r *resolver) defineOne(ctx context.Context, spec v1.EnvVar) error {
	var v variable
	var err error
	switch from := spec.ValueFrom; {
	case spec.Value != "" || from == nil:
		v, err = r.expand(spec.Value)
	case from.FieldRef != nil:
		v, err = r.field(from.FieldRef.FieldPath)
	case from.ResourceFieldRef != nil:
		v.value, err = downward.Resource(r.pod, r.container, from.ResourceFieldRef, r.Allocatable)
	case from.ConfigMapKeyRef != nil:
		ref := from.ConfigMapKeyRef
		return r.defineFromKey(ctx, spec.Name, object{configMap, ref.Name}, ref.Key, ref.Optional)
	case from.SecretKeyRef != nil:
		ref := from.SecretKeyRef
		return r.defineFromKey(ctx, spec.Name, object{secret, ref.Name}, ref.Key, ref.Optional)
	case from.FileKeyRef != nil:
		return r.defineFromFile(spec.Name, from.FileKeyRef)
	default:
		err = errors.New("valueFrom has no source that this node knows")
	}
	if err != nil {
		return err
	}
	return r.define(spec.Name, v)
}

func (r *resolver) defineFromKey(ctx context.Context, name string, from object, key string, optional *bool) error {
	data, err := r.data(ctx, from, optional)
	if err != nil {
		return err
	}
	if value, ok := data[key]; ok {
		return r.define(name, variable{value: value})
	}
	if ptr.Deref(optional, false) {
		return nil
	}
	return fmt.Errorf("couldn't find key %s in %s %s/%s", key, from.kind, r.pod.Namespace, from.name)
}

// data returns an object's keys and values. A missing optional object has none.
func (r *resolver) data(ctx context.Context, from object, optional *bool) (map[string]string, error) {
	if data, ok := r.read[from]; ok {
		return data, nil
	}
	data, err := from.read(ctx, r.Objects, r.pod.Namespace)
	switch {
	case err == nil:
		r.read[from] = data
	case apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) && ptr.Deref(optional, false):
		err = nil
	}
	return data, err
}

func (o object) read(ctx context.Context, objects Objects, namespace string) (map[string]string, error) {
	if o.kind == configMap {
		found, err := objects.GetConfigMap(ctx, namespace, o.name)
		if err != nil {
			return nil, err
		}
		return found.Data, nil // BinaryData is only for volumes.
	}
	found, err := objects.GetSecret(ctx, namespace, o.name)
	if err != nil {
		return nil, err
	}
	data := make(map[string]string, len(found.Data))
	for key, value := range found.Data {
		data[key] = string(value)
	}
	return data, nil
}

func (r *resolver) field(path string) (variable, error) {
	var addresses []netip.Addr
	switch path {
	case "status.podIP", "status.podIPs":
		addresses = r.PodIPs
		if len(addresses) == 0 && r.pod.Spec.HostNetwork {
			addresses = r.HostIPs
		}
	case "status.hostIP", "status.hostIPs":
		addresses = r.HostIPs
	default:
		value, err := downward.Field(r.pod, path)
		return variable{value: value}, err
	}
	switch {
	case len(addresses) == 0:
		return variable{awaitingIP: true}, nil
	case strings.HasSuffix(path, "IPs"):
		return variable{value: strings.Join(addressStrings(addresses), ",")}, nil
	default:
		return variable{value: addresses[0].String()}, nil
	}
}

func addressStrings(addresses []netip.Addr) []string {
	texts := make([]string, len(addresses))
	for i, address := range addresses {
		texts[i] = address.String()
	}
	return texts
}

// expand replaces references to the variables so far, and to the Services'.
func (r *resolver) expand(text string) (result variable, err error) {
	result.value, err = expand.String(text, func(name string) (string, bool) {
		if v, ok := r.variables[name]; ok {
			result.awaitingIP = result.awaitingIP || v.awaitingIP
			return v.value, !v.awaitingIP
		}
		value, ok := r.services[name]
		return value, ok
	})
	return result, err
}

func (r *resolver) expandAll(field string, texts []string) ([]string, error) {
	var expanded []string
	for i, text := range texts {
		v, err := r.expand(text)
		if err == nil {
			err = r.count(len(v.value))
		}
		if err != nil {
			return nil, fmt.Errorf("%s[%d]: %w", field, i, err)
		}
		expanded = append(expanded, v.value)
	}
	return expanded, nil
}
