//go:build e2e

package env

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func fromFile(name, path, key string, optional bool) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{FileKeyRef: &v1.FileKeySelector{VolumeName: "env", Path: path, Key: key, Optional: &optional}}}
}

func TestVariablesFromAFile(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	create := func(name, script string, variables ...v1.EnvVar) *testbed.Pod {
		spec := testbed.NewPod(name, testbed.Idle("main"))
		spec.Spec.Volumes = []v1.Volume{{Name: "env", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
		spec.Spec.InitContainers = []v1.Container{testbed.Shell("init", "cd /env; "+script)}
		spec.Spec.InitContainers[0].VolumeMounts = []v1.VolumeMount{{Name: "env", MountPath: "/env"}}
		spec.Spec.Containers[0].Env = variables
		return node.CreatePod(t, spec)
	}
	wantConfigError := func(pod *testbed.Pod) {
		pod.WaitContainer(t, "main", "held back", func(s v1.ContainerStatus) bool {
			return s.State.Waiting != nil && s.State.Waiting.Reason == "CreateContainerConfigError"
		})
	}

	plain := create("plain", `printf '# note\nA=one\nA=two\n' >file`,
		fromFile("A", "file", "A", false), fromFile("B", "file", "B", true), v1.EnvVar{Name: "C", Value: "$(A)!"})
	lacking := create("lacking", "echo A=one >file", fromFile("B", "file", "B", false))
	plain.WaitReady(t)
	plain.Expect(t, "main", testbed.Outputs{`echo "$A" "${B-unset}" "$C"`: "one unset one!"})
	wantConfigError(lacking)

	testbed.DiffersFromKubelet(t, "kubelet 1.34 knows no quotes, needs an optional variable's file, and hangs on a FIFO")
	fifo := create("fifo", "mkfifo file", fromFile("A", "file", "A", false))
	quoted := create("quoted", `printf "A='x\ny'\n" >file; ln -s /file link`, fromFile("A", "link", "A", false), fromFile("B", "missing", "B", true))
	quoted.WaitReady(t)
	quoted.Expect(t, "main", testbed.Outputs{`echo "$A" | tr '\n' /`: "x/y/"})
	wantConfigError(fifo)
}
