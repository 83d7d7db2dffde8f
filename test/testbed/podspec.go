package testbed

import (
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// IdleScript is a shell script that does nothing until SIGTERM, and then exits with 0 at once.
// Put it after other commands to keep a container running.
const IdleScript = `trap 'exit 0' TERM; while :; do sleep 3600 & wait; done`

// NewPod returns a pod with the given containers and a grace period of two seconds.
func NewPod(name string, containers ...v1.Container) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1.PodSpec{Containers: containers, TerminationGracePeriodSeconds: new(int64(2))},
	}
}

// Shell returns a busybox container that runs a script. As in any command, the agent expands
// $(NAME) if NAME is in the container's env, and reduces $$ to $.
func Shell(name, script string) v1.Container {
	return v1.Container{Name: name, Image: BusyboxImage, Command: []string{"sh", "-c", script}}
}

// Idle returns a container that runs [IdleScript].
func Idle(name string) v1.Container { return Shell(name, IdleScript) }

// WebServer returns a container that serves its /tmp over HTTP on port 8080, named "http".
// At first "/" answers with the pod's host name.
func WebServer(name string) v1.Container {
	c := Shell(name, "hostname >/tmp/index.html; httpd -p 8080 -h /tmp; "+IdleScript)
	c.Ports = []v1.ContainerPort{{Name: "http", ContainerPort: 8080}}
	return c
}

// Sidecar returns c made fit to be a sidecar among a pod's init containers.
func Sidecar(c v1.Container) v1.Container {
	c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	return c
}

// HostDir makes a directory for containers to write to. It lasts as long as the bed: a container
// may outlive its test, and would race the removal of a [testing.T.TempDir].
func HostDir(t TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(bed.Dir, "host-")
	must(t, err)
	must(t, os.Chmod(dir, 0o755))
	return dir
}

// MountHostDir mounts a directory of the host at /name in all of the pod's containers. Through it a
// test can steer them and watch them, with no help from the agent.
func MountHostDir(pod *v1.Pod, name, dir string) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: dir}}})
	for _, containers := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
		}
	}
}

// Resources parses requests and limits, each written as in "cpu=100m,memory=64Mi" or empty.
// It panics on anything else.
func Resources(requests, limits string) v1.ResourceRequirements {
	parse := func(text string) v1.ResourceList {
		if text == "" {
			return nil
		}
		list := v1.ResourceList{}
		for pair := range strings.SplitSeq(text, ",") {
			name, amount, _ := strings.Cut(pair, "=")
			list[v1.ResourceName(name)] = resource.MustParse(amount)
		}
		return list
	}
	return v1.ResourceRequirements{Requests: parse(requests), Limits: parse(limits)}
}

// Sized returns c with the given [Resources].
func Sized(c v1.Container, requests, limits string) v1.Container {
	c.Resources = Resources(requests, limits)
	return c
}

// ContainerStatus returns the status of the pod's container of that name, of whatever kind.
// It is zero if there is none yet.
func ContainerStatus(pod *v1.Pod, name string) v1.ContainerStatus {
	for _, status := range containerStatuses(pod) {
		if status.Name == name {
			return status
		}
	}
	return v1.ContainerStatus{}
}

func containerStatuses(pod *v1.Pod) []v1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
}

// Condition returns the pod's condition of that type. It is zero if there is none.
func Condition(pod *v1.Pod, kind v1.PodConditionType) v1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.PodCondition{}
}

// IsReady reports whether the pod's Ready condition is true.
func IsReady(pod *v1.Pod) bool { return Condition(pod, v1.PodReady).Status == v1.ConditionTrue }

// IsNodeReady reports whether the node's Ready condition is true.
func IsNodeReady(node *v1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
		return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue
	})
}
