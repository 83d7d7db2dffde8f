//go:build e2e

package users

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/users/program"
)

// switchableProbe returns a probe of the pod's address, and the switch that makes it pass.
func switchableProbe(t *testing.T) (*v1.Probe, *atomic.Bool) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	passes := new(atomic.Bool)
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if !passes.Load() {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}))
	}()
	get := &v1.HTTPGetAction{Port: intstr.FromInt(listener.Addr().(*net.TCPAddr).Port)}
	return &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: get}, PeriodSeconds: 1, FailureThreshold: 1, TimeoutSeconds: 30}, passes
}

func TestVirtualKubeletProvider(t *testing.T) {
	t.Parallel()
	const nodeName = "virtual"
	provider, cluster := build(t, "provider"), testbed.SharedCluster(t)
	// A provider's informers list every Secret, which a node's own credentials may not.
	home := program.Home(t, cluster.Config)
	// It exists before they start, so that no pod can get ahead of it.
	namespace := cluster.Namespace(t)
	testbed.Create(t, cluster.Client.CoreV1().ConfigMaps(namespace),
		&v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}, Data: map[string]string{"CODE": "3"}})
	program.Start(t, home, provider, "-kubeconfig=kubeconfig", "-name="+nodeName)
	program.WaitReady(t, cluster, nodeName)
	run := func(t *testing.T, name string, c v1.Container) *testbed.Pod {
		pod := testbed.NewPod(name, c)
		pod.Namespace, pod.Spec.NodeName, pod.Spec.RestartPolicy = namespace, nodeName, v1.RestartPolicyNever
		return cluster.CreatePod(t, pod)
	}

	t.Run("variables and exits", func(t *testing.T) {
		c := testbed.Shell("main", `[ "$IP" = 127.0.0.1 ] && exit $(CODE)`)
		c.EnvFrom = []v1.EnvFromSource{{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}}}}
		c.Env = []v1.EnvVar{{Name: "IP", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.podIP"}}}}
		failed := run(t, "bad", c).WaitPhase(t, v1.PodFailed)
		if end := testbed.ContainerStatus(failed, "main").State.Terminated; end == nil || end.ExitCode != 3 || end.Reason != "Error" {
			t.Errorf("the pod is %s, want an Error with code 3", testbed.Summary(failed))
		}
		run(t, "good", testbed.Shell("main", "true")).WaitPhase(t, v1.PodSucceeded)
	})

	t.Run("probes", func(t *testing.T) {
		c := testbed.Shell("main", "exec sleep 3600")
		var ready, alive *atomic.Bool
		c.ReadinessProbe, ready = switchableProbe(t)
		c.LivenessProbe, alive = switchableProbe(t)
		alive.Store(true)
		pod := run(t, "probed", c)
		pod.WaitEvent(t, "Unhealthy")
		if testbed.IsReady(pod.WaitPhase(t, v1.PodRunning)) {
			t.Error("the pod is Ready before its probe passes")
		}
		ready.Store(true)
		pod.WaitReady(t)
		alive.Store(false)
		pod.WaitPhase(t, v1.PodFailed)
	})

	t.Run("deletion", func(t *testing.T) {
		pod := run(t, "deleted", testbed.Shell("main", "echo $$$$ >new && mv new pid && exec sleep 3600"))
		pod.WaitReady(t)
		var pid []byte
		testbed.Eventually(t, "the process ID", func(context.Context) (err error) {
			pid, err = os.ReadFile(filepath.Join(home, "pid"))
			return err
		})
		pod.Delete(t)
		pod.WaitGone(t)
		testbed.Eventually(t, "the process to end", func(context.Context) error {
			if _, err := os.Stat("/proc/" + strings.TrimSpace(string(pid))); !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("process %s is there", pid)
			}
			return nil
		})
	})
}

func TestProviderLinksOnlyThreeComponents(t *testing.T) {
	var public []string
	for _, dep := range strings.Fields(program.Output(t, "./with-checkout", "go", "list", "-deps", "./provider")) {
		if dir, ok := strings.CutPrefix(dep, "github.com/nodekit/nodekit/"); ok && !strings.HasPrefix(dir, "internal/") {
			public = append(public, dir)
		}
	}
	slices.Sort(public)
	check.Equal(t, "what it links", public, []string{"pod/env", "prober", "status"})
}
