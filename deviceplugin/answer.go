package deviceplugin

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
)

// onlyAnswer returns the answer for the one container that was asked about, if a runtime can use it.
func onlyAnswer(response *pluginapi.AllocateResponse) (*pluginapi.ContainerAllocateResponse, error) {
	if len(response.ContainerResponses) == 0 {
		return nil, errors.New("container_responses is empty")
	}
	answer := response.ContainerResponses[0]
	for name, value := range answer.Envs {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return nil, fmt.Errorf("envs[%.255q] can't be a variable", name)
		}
	}
	for i, mount := range answer.Mounts {
		if mount.ContainerPath == "" || mount.HostPath == "" {
			return nil, fmt.Errorf("mounts[%d] needs both container_path and host_path", i)
		}
	}
	for i, device := range answer.Devices {
		if device.HostPath == "" {
			return nil, fmt.Errorf("devices[%d].host_path is empty", i)
		}
		if strings.Trim(device.Permissions, "rwm") != "" {
			return nil, fmt.Errorf("devices[%d].permissions is %.20q, but may have only r, w and m", i, device.Permissions)
		}
	}
	for i, device := range answer.CdiDevices {
		if kind, name, _ := strings.Cut(device.Name, "="); !strings.Contains(kind, "/") || name == "" {
			return nil, fmt.Errorf("cdi_devices[%d].name is %.255q, not a name like example.com/gpu=0", i, device.Name)
		}
	}
	return answer, nil
}

// apply adds an answer to a container. Where it clashes with what is there, that stays.
func apply(answer *pluginapi.ContainerAllocateResponse, options *nodekit.ContainerOptions) {
	var env []nodekit.EnvVar
	for _, name := range slices.Sorted(maps.Keys(answer.GetEnvs())) {
		env = append(env, nodekit.EnvVar{Name: name, Value: answer.Envs[name]})
	}
	options.Env = appendNew(options.Env, env, func(v nodekit.EnvVar) string { return v.Name })

	var mounts []nodekit.Mount
	for _, m := range answer.GetMounts() {
		mounts = append(mounts, nodekit.Mount{ContainerPath: m.ContainerPath, HostPath: m.HostPath, ReadOnly: m.ReadOnly})
	}
	options.Mounts = appendNew(options.Mounts, mounts, func(m nodekit.Mount) string { return m.ContainerPath })

	var nodes []nodekit.Device
	for _, d := range answer.GetDevices() {
		nodes = append(nodes, nodekit.Device{ContainerPath: cmp.Or(d.ContainerPath, d.HostPath), HostPath: d.HostPath, Permissions: d.Permissions})
	}
	options.Devices = appendNew(options.Devices, nodes, func(d nodekit.Device) string { return d.ContainerPath })

	var cdi []string
	for _, d := range answer.GetCdiDevices() {
		cdi = append(cdi, d.Name)
	}
	options.CDIDevices = appendNew(options.CDIDevices, cdi, func(name string) string { return name })

	for key, value := range answer.GetAnnotations() {
		if _, taken := options.Annotations[key]; !taken {
			options.Annotations[key] = value
		}
	}
}

// appendNew appends the items whose keys the list lacks.
func appendNew[T any](list, items []T, keyOf func(T) string) []T {
	seen := map[string]bool{}
	for _, item := range list {
		seen[keyOf(item)] = true
	}
	for _, item := range items {
		if key := keyOf(item); !seen[key] {
			seen[key] = true
			list = append(list, item)
		}
	}
	return list
}
