//go:build e2e

package server

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// awaitAnswer asks until the answer matches each pattern. With -v it shows the answer.
func awaitAnswer(t *testing.T, ask func() (string, error), patterns ...string) (answer string) {
	t.Helper()
	testbed.Eventually(t, "the explanation", func(context.Context) (err error) {
		if answer, err = ask(); err != nil {
			return err
		}
		for _, pattern := range patterns {
			if !regexp.MustCompile(pattern).MatchString(answer) {
				return fmt.Errorf("nothing matches %s in:\n%s", pattern, answer)
			}
		}
		return nil
	})
	t.Logf("\n%s", answer)
	return answer
}

func TestExplain(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet has no /explain")
	node := testbed.SharedNode(t)
	create := func(t *testing.T, pod *v1.Pod) (*testbed.Pod, func() (string, error)) {
		created := node.CreatePod(t, pod)
		return created, func() (string, error) {
			return node.Cluster.TryKubectl(t, "", "get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/explain/"+created.Namespace+"/"+created.Name)
		}
	}

	t.Run("a missing ConfigMap, and then a preStop hook", func(t *testing.T) {
		t.Parallel()
		c := testbed.Idle("c")
		c.VolumeMounts = []v1.VolumeMount{{Name: "v", MountPath: "/v"}}
		c.Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 100}}}
		spec := testbed.NewPod("web", c)
		spec.Spec.TerminationGracePeriodSeconds = new(int64(100))
		settings := v1.LocalObjectReference{Name: "settings"}
		spec.Spec.Volumes = []v1.Volume{{Name: "v", VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: settings}}}}
		pod, ask := create(t, spec)
		awaitAnswer(t, ask, `failed in: +hook volume`, `last error: .*volume "v".*"settings" not found`, `next try: +in `)

		_, err := node.Cluster.Client.CoreV1().ConfigMaps(pod.Namespace).Create(t.Context(), &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}}, metav1.CreateOptions{})
		check.Must(t, err)
		pod.WaitReady(t)
		awaitAnswer(t, ask, `is Running and ready. It waits for nothing`, `s +CRI RunPodSandbox`, `s +StartContainer c\n`)

		pod.Delete(t)
		awaitAnswer(t, ask, `- the preStop hook of container "c", .* s of (99|100) s`)
		pod.DeleteWithGrace(t, 1)
	})

	t.Run("an image that can't be pulled", func(t *testing.T) {
		t.Parallel()
		c := testbed.Idle("c")
		c.Image, c.ImagePullPolicy = "127.0.0.1:1/absent:1", v1.PullIfNotPresent
		_, ask := create(t, testbed.NewPod("pull", c))
		awaitAnswer(t, ask, `- container "c" to start`, `failed in: +hook image`, `last error: .*absent:1`, `next try: +in `)
	})

	t.Run("a probe, a crash and a finalizer, with no secret", func(t *testing.T) {
		t.Parallel()
		const value = "hunter2-hunter2"
		secret := &v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "login"}, StringData: map[string]string{"PASSWORD": value}}
		_, err := node.Cluster.Client.CoreV1().Secrets(node.Cluster.Namespace(t)).Create(t.Context(), secret, metav1.CreateOptions{})
		check.Must(t, err)
		unready, broken := testbed.Idle("unready"), testbed.Idle("broken")
		unready.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "login"}}}}
		unready.ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", "echo $PASSWORD; false"}}}}
		broken.EnvFrom, broken.Command = unready.EnvFrom, []string{"$(PASSWORD)"}
		spec := testbed.NewPod("login", unready, broken)
		spec.Spec.RestartPolicy, spec.Finalizers = v1.RestartPolicyAlways, []string{"example.com/keep"}
		pod, ask := create(t, spec)
		answer := awaitAnswer(t, ask,
			`- the readiness probe of container "unready" to pass.*\n +last error: the command failed`,
			`- the end of container "broken"'s crash back-off.*\n +last error: it exited with code 128`,
			`StartContainer broken, failed.*\[redacted\]`)
		if strings.Contains(answer, value) {
			t.Error("the answer has the Secret's value")
		}

		pod.DeleteWithGrace(t, 1)
		awaitAnswer(t, ask, `- controllers to remove its finalizers \["example.com/keep"\]`)
		pod.Update(t, func(pod *v1.Pod) { pod.Finalizers = nil })
	})
}

func TestExplainWithNoAPIServer(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet has no explain command")
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	explain := func(args ...string) func() (string, error) {
		return func() (string, error) {
			return node.Command(append([]string{testbed.AgentBinary(t), "explain", "--root-dir", node.RootDir}, args...)...)
		}
	}
	const well = `^Node \S+ has 0 troubles and 0 stuck pods`
	dir := testbed.HostDir(t)
	spec := testbed.NewPod("job", testbed.Shell("c", "until [ -e /host/done ]; do sleep 0.1; done"))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	testbed.MountHostDir(spec, "host", dir)
	job := node.CreatePod(t, spec)
	job.WaitReady(t)
	awaitAnswer(t, explain(), well)

	cluster.StopAPIServer(t)
	testbed.WriteFile(t, filepath.Join(dir, "done"), "")
	node.WriteManifest(t, testbed.NewPod("etcd", testbed.Idle("c")))
	node.WriteManifest(t, testbed.NewPod("typo", v1.Container{Name: "c"}))
	awaitAnswer(t, explain(),
		`Can't get the node's pods from the API server.\n.*\n[^<\n]*refused`,
		`Can't update the Node`, `Refusing a static pod manifest.\n.*\n.*image`,
		`/job is Succeeded. It waits for:\n- the API server to take its status.*\n +last error: `)
	awaitAnswer(t, explain("etcd"), `is Running and ready. It waits for:\n- the API server to have its mirror pod`)
	awaitAnswer(t, explain("-o", "json", job.Namespace+"/job"), `"for": "the API server to take its status"`)
	_, err := explain("absent")()
	failsWith(t, err, `has no pod "absent"`)

	cluster.StartAPIServer(t)
	node.RemoveManifest(t, "typo")
	awaitAnswer(t, explain(), well)
}
