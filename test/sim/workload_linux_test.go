package sim

import (
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
)

type kind string

const (
	// A server has probes, a postStart handler, a ConfigMap and a token.
	server kind = "server"
	// A crasher fails for as long as the storm lasts.
	crasher kind = "crasher"
	// A job is run again if it fails, and a payment never.
	job     kind = "job"
	payment kind = "payment"
)

// workload is what a pod has really done. The world's lock guards it.
type workload struct {
	kind kind
	runs map[string]int // by container
	// disturbed means that the pod has been deleted, so its containers may be stopped.
	disturbed bool
}

// veteran is the first pod, a server that is there through the whole storm.
const veteran = "server-0"

func (w *world) anyKind() kind { return []kind{server, crasher, job, payment, payment}[w.intN(5)] }

func (w *world) createPod(k kind) {
	w.mu.Lock()
	name := fmt.Sprint(k, "-", len(w.pods))
	w.pods[name] = &workload{kind: k, runs: map[string]int{}}
	w.mu.Unlock()
	w.note("%s is created", name)

	main := v1.Container{Name: "main", Image: "app:1", ImagePullPolicy: v1.PullIfNotPresent}
	spec := v1.PodSpec{NodeName: nodeName, RestartPolicy: v1.RestartPolicyAlways, TerminationGracePeriodSeconds: new(int64(30)), ServiceAccountName: "default"}
	switch k {
	case server:
		succeed := &v1.ExecAction{Command: []string{"true"}}
		main.LivenessProbe = &v1.Probe{PeriodSeconds: 5, FailureThreshold: 1, ProbeHandler: v1.ProbeHandler{Exec: succeed}}
		main.ReadinessProbe = &v1.Probe{PeriodSeconds: 30, ProbeHandler: v1.ProbeHandler{Exec: succeed}}
		main.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 1}}}
		main.VolumeMounts = []v1.VolumeMount{{Name: "files", MountPath: "/files"}}
		spec.Volumes = []v1.Volume{projectedFiles()}
	case job:
		spec.RestartPolicy = v1.RestartPolicyOnFailure
	case payment:
		spec.RestartPolicy = v1.RestartPolicyNever
		spec.InitContainers = []v1.Container{{Name: "init", Image: main.Image, ImagePullPolicy: main.ImagePullPolicy}}
	case crasher:
	}
	spec.Containers = []v1.Container{main}
	if name != veteran {
		w.addVolumes(&spec)
	}
	w.api.edit(key{"pods", name}, func(object) object {
		return &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name), Generation: 1, CreationTimestamp: metav1.Now()},
			Spec:       spec,
			Status:     v1.PodStatus{Phase: v1.PodPending},
		}
	})
}

func projectedFiles() v1.Volume {
	return v1.Volume{Name: "files", VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}}},
		{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", ExpirationSeconds: new(int64(3600))}},
	}}}}
}

// behavior is that of a container's process.
func (w *world) behavior(sandbox *runtimeapi.PodSandboxConfig, c *runtimeapi.ContainerConfig) critest.Behavior {
	name, container := sandbox.GetMetadata().GetName(), c.GetMetadata().GetName()
	w.mu.Lock()
	pod := w.pods[name]
	w.mu.Unlock()
	b := critest.Behavior{StopDelay: time.Second, RunFor: time.Duration(w.intN(5_000)) * time.Millisecond}
	b.OnStart = func() {
		w.note("%s runs %s", name, container)
		w.checkMounts(name, c)
		w.mu.Lock()
		pod.runs[container]++
		ranBefore := pod.runs[container] > 1
		mayRunAgain := pod.kind == crasher || (pod.kind != payment && pod.disturbed)
		w.mu.Unlock()
		// This also catches a healthy container that was stopped.
		if ranBefore && !mayRunAgain {
			w.violate("%s of %s ran again", container, name)
		}
	}
	switch {
	case pod.kind == job, pod.kind == payment:
		b.Exit = &critest.Exit{}
	case pod.kind == crasher && w.stormy.Load():
		b.Exit = &critest.Exit{Code: 1}
	}
	return b
}

func (w *world) apiPods() (pods []*v1.Pod) {
	objects, _ := w.api.list("pods", "")
	for _, o := range objects {
		pods = append(pods, o.(*v1.Pod))
	}
	return pods
}

func (w *world) disturb(name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pods[name].disturbed = true
}

func (w *world) deletePod(name string) {
	if name == veteran {
		return
	}
	force := w.intN(4) == 0
	w.note("%s is deleted; by force: %t", name, force)
	w.disturb(name)
	w.api.edit(key{"pods", name}, func(o object) object {
		// The API server removes a pod that has ended at once.
		if o == nil || force || hasEnded(o.(*v1.Pod)) {
			return nil
		}
		o.SetDeletionTimestamp(new(metav1.Now()))
		o.SetDeletionGracePeriodSeconds(new(int64(30)))
		return o
	})
}

func hasEnded(pod *v1.Pod) bool {
	return pod.Status.Phase == v1.PodSucceeded || pod.Status.Phase == v1.PodFailed
}

func (w *world) changeSettings() {
	w.api.edit(key{"configmaps", "settings"}, func(object) object {
		return &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "settings"}, Data: map[string]string{"changed": time.Now().String()}}
	})
}

// backUp returns a function that restores etcd, and so removes the pods created meanwhile.
func (w *world) backUp() func() {
	w.note("etcd is backed up")
	restore := w.api.backUp()
	w.mu.Lock()
	known := len(w.pods)
	w.mu.Unlock()
	disturbAndRestore := func() (replaced, restored map[key]object) {
		w.noteFault("etcd is restored")
		for _, pod := range w.apiPods() {
			var number int
			if _, err := fmt.Sscanf(pod.Name[len(w.workload(pod.Name).kind):], "-%d", &number); err != nil || number >= known {
				w.disturb(pod.Name)
			}
		}
		return restore()
	}
	return func() { w.driver.restoreEtcd(disturbAndRestore) }
}

func (w *world) workload(name string) *workload {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.pods[name]
}
