//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestSmokePodFromCreationToDeletion(t *testing.T) {
	t.Parallel()
	for _, version := range []testbed.Containerd{testbed.Containerd2, testbed.Containerd16} {
		t.Run("containerd "+string(version), func(t *testing.T) {
			t.Parallel()
			node := testbed.SharedNodeOn(t, version)
			if got := node.Object(t).Status.NodeInfo.ContainerRuntimeVersion; !strings.HasPrefix(got, "containerd://"+string(version)+".") {
				t.Errorf("the node's runtime is %q", got)
			}
			pod := node.CreatePod(t, testbed.NewPod("hello", testbed.Shell("main", "echo hello; "+testbed.IdleScript)))
			pod.WaitReady(t)

			testbed.Eventually(t, "kubectl logs to show the greeting", func(context.Context) error {
				if got := node.Cluster.Kubectl(t, "logs", pod.Name); got != "hello\n" {
					return fmt.Errorf("it shows %q", got)
				}
				return nil
			})
			if got := pod.Exec(t, "main", "hostname"); got != "hello\n" {
				t.Errorf("kubectl exec hostname printed %q", got)
			}

			pod.Delete(t)
			pod.WaitGone(t)
			for _, c := range node.Runtime.Containers(t, pod.UID) {
				if c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
					t.Errorf("container %s outlives its pod", c.Id)
				}
			}
		})
	}
}

func TestSmokeWorkloadsAcrossTwoNodes(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{Controllers: true})
	nodes := []*testbed.Node{cluster.AddNode(t, testbed.NodeOptions{}), cluster.AddNode(t, testbed.NodeOptions{})}
	namespace := cluster.Namespace(t)

	// oneOnEachNode keeps apart the pods of one app and, in a Deployment, of one revision.
	oneOnEachNode := func(app string, container v1.Container) v1.PodTemplateSpec {
		labels := map[string]string{"app": app}
		spec := testbed.NewPod(app, container).Spec
		spec.TopologySpreadConstraints = []v1.TopologySpreadConstraint{{
			MaxSkew:           1,
			TopologyKey:       v1.LabelHostname,
			WhenUnsatisfiable: v1.DoNotSchedule,
			LabelSelector:     &metav1.LabelSelector{MatchLabels: labels},
			MatchLabelKeys:    []string{appsv1.DefaultDeploymentUniqueLabelKey},
		}}
		return v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec}
	}
	podsByNode := func(app string) map[string]v1.Pod {
		list, err := cluster.Client.CoreV1().Pods(namespace).List(t.Context(), metav1.ListOptions{LabelSelector: "app=" + app})
		if err != nil {
			t.Fatal(err)
		}
		byNode := map[string]v1.Pod{}
		for _, pod := range list.Items {
			if pod.DeletionTimestamp == nil {
				byNode[pod.Spec.NodeName] = pod
			}
		}
		if len(byNode) != len(nodes) {
			t.Fatalf("the pods of %s are on %v, want one on each node", app, slices.Collect(maps.Keys(byNode)))
		}
		return byNode
	}
	timeout := "--timeout=" + (testbed.Patience - 10*time.Second).String()

	web := oneOnEachNode("web", testbed.WebServer("web"))
	web.Spec.Containers[0].ReadinessProbe = &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("http")}},
		PeriodSeconds: 1,
	}
	if _, err := cluster.Client.AppsV1().Deployments(namespace).Create(t.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec:       appsv1.DeploymentSpec{Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: web.Labels}, Template: web},
	}, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	cluster.Kubectl(t, "rollout", "status", "deployment/web", timeout)
	cluster.Kubectl(t, "set", "image", "deployment/web", "web="+testbed.OtherBusyboxImage)
	cluster.Kubectl(t, "rollout", "status", "deployment/web", timeout)

	servers := podsByNode("web")
	client, server := servers[nodes[0].Name], servers[nodes[1].Name]
	got := cluster.FollowPod(t, namespace, client.Name).Exec(t, "web", "cat /etc/image; wget -qO- http://"+server.Status.PodIP+":8080/")
	if want := "2" + server.Name + "\n"; got != want {
		t.Errorf("the new image's mark and the other node's page are %q, want %q", got, want)
	}

	// The spread counts only pods that have not ended, so they wait for each other.
	work := oneOnEachNode("work", testbed.Shell("work", "until [ -e /tmp/finish ]; do sleep 0.1; done"))
	work.Spec.RestartPolicy = v1.RestartPolicyNever
	if _, err := cluster.Client.BatchV1().Jobs(namespace).Create(t.Context(), &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "work"},
		Spec:       batchv1.JobSpec{Completions: new(int32(2)), Parallelism: new(int32(2)), Template: work},
	}, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	cluster.Kubectl(t, "wait", "job/work", "--for=jsonpath={.status.ready}=2", timeout)
	for _, pod := range podsByNode("work") {
		// The container may end, and take this command with it, before the command has returned.
		if _, err := cluster.TryKubectl(t, "", "exec", pod.Name, "--", "touch", "/tmp/finish"); err != nil {
			t.Log(err)
		}
	}
	cluster.Kubectl(t, "wait", "job/work", "--for=condition=Complete", timeout)
}
