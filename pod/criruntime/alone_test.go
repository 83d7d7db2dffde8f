package criruntime_test

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestWhatNoHookProvidesIsNotPretended(t *testing.T) {
	for field, edit := range map[string]func(*v1.PodSpec){
		"spec.hostUsers": func(s *v1.PodSpec) { s.HostUsers = new(false) },
		"volumeMounts[0]": func(s *v1.PodSpec) {
			s.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}}
		},
		"volumeDevices[0]": func(s *v1.PodSpec) {
			s.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "data", DevicePath: "/dev/data"}}
		},
		"env[0]": func(s *v1.PodSpec) { s.Containers[0].Env = []v1.EnvVar{{Name: "MODE", Value: "safe"}} },
	} {
		withRig(t, critest.Options{}, func(r *rig) {
			pod := newPod("web", v1.RestartPolicyAlways, edit)
			r.start(pod)
			check.Equal(r.T, "containers without their "+field, len(r.cri.Containers()), 0)
			check.Contains(r.T, "the status", fmt.Sprint(r.status(pod)), field)
		})
	}
}

func TestRuntimeClassIsNotIgnored(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.start(newPod("web", v1.RestartPolicyAlways, func(s *v1.PodSpec) { s.RuntimeClassName = new("sandboxed") }))
		check.Equal(r.T, "sandboxes", len(r.cri.Sandboxes()), 0)
	})
}

func TestDeviceNodesReachTheRuntime(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.must(r.createWith(nodekit.ContainerOptions{Devices: []nodekit.Device{{ContainerPath: "/dev/gpu", HostPath: "/dev/gpu3", Permissions: "rw"}}}))
		var devices []string
		for _, c := range r.cri.Containers() {
			for _, d := range c.Config.Devices {
				devices = append(devices, d.HostPath+":"+d.ContainerPath+":"+d.Permissions)
			}
		}
		check.Equal(r.T, "devices", devices, []string{"/dev/gpu3:/dev/gpu:rw"})
	})
}
