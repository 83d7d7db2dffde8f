//go:build e2e

package kubeadm

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestControlPlaneOutlivesEverySwitch(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	host := newHost(t)
	importImages(t, host)
	type agent struct{ binary, version string }
	stock, ours := agent{testbed.Program(t, "kubelet"), version}, agent{testbed.AgentBinary(t), version + "+nodekit"}
	run(t, host, "ln", "-sf", stock.binary, "/usr/local/bin/kubelet")
	kubeadm(t, host, "init", map[string]string{"VERSION": version, "REPOSITORY": repository, "TOKEN": token, "IP": host.IP})
	expect(t, host, "serviceaccount/default", "get", "serviceaccount", "default", "--output=name")
	waitControlPlane(t, host)
	before := controlPlaneOf(t, host)
	writes := startWriter(t, host)

	turns := 0
	switchTo := func(next agent, meanwhile string) {
		t.Helper()
		run(t, host, "systemctl", "stop", "kubelet")
		run(t, host, "sh", "-ec", "cd /etc/kubernetes/manifests; "+meanwhile)
		run(t, host, "ln", "-sf", next.binary, "/usr/local/bin/kubelet")
		run(t, host, "systemctl", "restart", "kubelet")
		expect(t, host, "True "+next.version, "get", "node", host.Name, "--output=jsonpath="+ready+" {.status.nodeInfo.kubeletVersion}")

		// An agent that has run a pod from its start to its end has long since judged those that it found.
		turns++
		name := fmt.Sprint("turn-", turns)
		run(t, host, kubectl(t, "run", name, "--image="+testbed.BusyboxImage,
			`--overrides={"spec": {"nodeName": "`+host.Name+`"}}`, "--", "sh", "-c", testbed.IdleScript)...)
		expect(t, host, "True", "get", "pod", name, "--output=jsonpath="+ready)
		run(t, host, kubectl(t, "delete", "pod", name)...)
		waitControlPlane(t, host)
		writes.waitForAnother(t)
	}

	// Configuration management has written two of the files again, with the same bytes.
	switchTo(ours, "cp etcd.yaml ../copy; mv ../copy etcd.yaml; touch kube-apiserver.yaml")
	check.Equal(t, "the control plane under the agent", controlPlaneOf(t, host), before)
	switchTo(stock, "true")
	check.Equal(t, "the control plane under the kubelet", controlPlaneOf(t, host), before)
	switchTo(ours, "true")
	check.Equal(t, "the control plane under the agent again", controlPlaneOf(t, host), before)

	switchTo(ours, "sed -i 's/- kube-scheduler$/&\\n    - --v=1/' kube-scheduler.yaml")
	expect(t, host, "--v=1 True", "get", "pod", "kube-scheduler-"+host.Name, "--namespace=kube-system",
		"--output=jsonpath={.spec.containers[0].command[1]} "+ready)
	after := controlPlaneOf(t, host)
	if after["kube-scheduler"] == before["kube-scheduler"] {
		t.Error("the scheduler was not replaced")
	}
	want := maps.Clone(before)
	want["kube-scheduler"] = after["kube-scheduler"]
	check.Equal(t, "the control plane after an edit", after, want)
}

func waitControlPlane(t *testing.T, host *testbed.Host) {
	t.Helper()
	for _, component := range components {
		expect(t, host, "True", "get", "pod", component+"-"+host.Name, "--namespace=kube-system", "--output=jsonpath="+ready)
	}
}

// controlPlaneOf returns the UID of each component's mirror, and its container by the runtime's account.
func controlPlaneOf(t *testing.T, host *testbed.Host) map[string]string {
	t.Helper()
	all := map[string]string{}
	for _, component := range components {
		all[component] = run(t, host, kubectl(t, "get", "pod", component+"-"+host.Name, "--namespace=kube-system", "--output=jsonpath={.metadata.uid}")...)
	}
	for _, c := range host.Runtime.Containers(t, "") {
		if _, isComponent := all[c.Metadata.Name]; isComponent && c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
			all[c.Metadata.Name] += " " + c.Id
		}
	}
	return all
}

// writer is a client that writes to the API server until the test ends, which any error fails.
type writer struct{ done atomic.Int64 }

func startWriter(t *testing.T, host *testbed.Host) *writer {
	config, err := clientcmd.RESTConfigFromKubeConfig([]byte(run(t, host, "cat", "/etc/kubernetes/admin.conf")))
	check.Must(t, err)
	config.QPS = -1
	client, err := corev1.NewForConfig(config)
	check.Must(t, err)
	configMaps := client.ConfigMaps(metav1.NamespaceDefault)
	counter := &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "counter"}}
	testbed.Create(t, configMaps, counter)

	w := &writer{}
	var running sync.WaitGroup
	running.Go(func() {
		wait.UntilWithContext(t.Context(), func(ctx context.Context) {
			counter.Data = map[string]string{"writes": strconv.FormatInt(w.done.Load(), 10)}
			if _, err := configMaps.Update(ctx, counter, metav1.UpdateOptions{}); err == nil {
				w.done.Add(1)
			} else if ctx.Err() == nil {
				t.Errorf("after %d writes: %v", w.done.Load(), err)
			}
		}, 50*time.Millisecond)
	})
	t.Cleanup(func() {
		running.Wait()
		t.Logf("the client wrote %d times", w.done.Load())
	})
	return w
}

func (w *writer) waitForAnother(t *testing.T) {
	t.Helper()
	before := w.done.Load()
	testbed.Eventually(t, "the client to write", func(context.Context) error {
		if w.done.Load() == before {
			return fmt.Errorf("it has stopped at %d writes", before)
		}
		return nil
	})
}
