package criruntime_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// createWith creates one more container in a running pod, as hooks have configured it.
func (r *rig) createWith(options nodekit.ContainerOptions) error {
	r.Helper()
	pod := newPod("web", v1.RestartPolicyAlways)
	r.start(pod)
	r.stop()
	options.Image.Ref = "app"
	_, err := r.runtime.CreateContainer(r.Context(), lifecycle.ContainerSpec{
		SandboxID: nodekit.SandboxID(r.cri.Containers()[0].SandboxID),
		Sandbox:   lifecycle.SandboxSpec{Pod: pod, Options: &nodekit.SandboxOptions{}},
		Container: &v1.Container{Name: "more", Image: "app"},
		Options:   &options,
	})
	return err
}

func TestBytesThatWouldNotReachTheProcessAreRefused(t *testing.T) {
	const invalid, withNUL = "hunter2\xff", "hunter2\x00"
	env := func(name, value string) []nodekit.EnvVar { return []nodekit.EnvVar{{Name: name, Value: value}} }
	for want, options := range map[string]nodekit.ContainerOptions{
		`env "KEY": the value is not valid UTF-8`:  {Env: env("KEY", invalid), Args: []string{invalid}},
		`env "KEY": the value has a NUL byte`:      {Env: env("KEY", withNUL)},
		`env "HALF": the value is not valid UTF-8`: {Env: env("HALF", "hunter2\xed\xa0\x80")},
		`env "K\xff": the name is not valid UTF-8`: {Env: env("K\xff", "hunter2")},
		"command[1] is not valid UTF-8":            {Command: []string{"app", invalid}},
		"args[0] has a NUL byte":                   {Args: []string{withNUL}},
	} {
		withRig(t, critest.Options{}, func(r *rig) {
			err := r.createWith(options)
			if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
				r.Errorf("the error is %v, want one with %s and without the value", err, want)
			}
			check.Equal(r.T, "containers", len(r.cri.Containers()), 1)
		})
	}
	withRig(t, critest.Options{}, func(r *rig) {
		r.must(r.createWith(nodekit.ContainerOptions{Env: env("TEXT", "\ufffd\x01\n\U0010ffff")}))
	})
}

func TestImageVolumeCarriesItsName(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.must(r.createWith(nodekit.ContainerOptions{Mounts: []nodekit.Mount{{ContainerPath: "/data", Image: "sha256:1", ImageName: "data:1"}}}))
		image := r.cri.Containers()[1].Config.Mounts[0].Image
		check.Equal(r.T, "image and name", []string{image.Image, image.UserSpecifiedImage}, []string{"sha256:1", "data:1"})
	})
}

func TestModesDoNotDependOnTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	withRig(t, critest.Options{}, func(r *rig) {
		r.start(newPod("web", v1.RestartPolicyAlways))
		for path, want := range map[string]fs.FileMode{
			"pods": 0o755, "pods/ns_web_uid-w": 0o755, "pods/ns_web_uid-w/main": 0o755, "links": 0o755,
			"root/pods/uid-w": 0o750, "root/pods/uid-w/containers/main/0": 0o666,
		} {
			info, err := os.Stat(filepath.Join(filepath.Dir(r.opts.RootDir), path))
			r.must(err)
			check.Equal(r.T, path, info.Mode().Perm(), want)
		}
	})
}

func TestStatusNamesTheImageThatWasAskedFor(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.cri.AddImage(&runtimeapi.Image{Id: "sha256:1", RepoTags: []string{"example.test/web:1", "docker.io/library/web:2"}})
		pod := newPod("web", v1.RestartPolicyAlways, func(spec *v1.PodSpec) { spec.Containers[0].Image = "web:2" })
		for _, agent := range []string{"the first agent", "the next agent"} {
			r.start(pod)
			check.Equal(r.T, "the image under "+agent, r.main(pod).Image, "docker.io/library/web:2")
		}
	})
}
