//go:build e2e

package distributions

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/test/distributions"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func idlePod() *v1.Pod { return testbed.NewPod("idle", testbed.Idle("main")) }

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	check.Must(t, err)
	return string(content)
}

func TestEKS(t *testing.T) {
	t.Parallel()
	distributions.EKS.Switch(t).RunPod(t, idlePod())
}

func TestKind(t *testing.T) {
	t.Parallel()
	distributions.Kind.Switch(t)
}

func TestK3s(t *testing.T) {
	t.Parallel()
	distributions.K3s.Switch(t)
}

func TestRKE2(t *testing.T) {
	t.Parallel()
	node := distributions.RKE2.Switch(t)
	check.Equal(t, "--log-file", node.Object(t).Annotations["example.com/log-file"], "kubelet.log")
}

func TestTalos(t *testing.T) {
	t.Parallel()
	node := distributions.Talos.Switch(t)
	node.RunPod(t, idlePod()).Expect(t, "main", testbed.Outputs{"awk '/^Seccomp:/ {print $2}' /proc/1/status": "2"})
	check.Contains(t, "the agent's cgroups", readFile(t, fmt.Sprintf("/proc/%d/cgroup", node.AgentPID())), "/podruntime/kubelet\n")
}

func TestAKS(t *testing.T) {
	t.Parallel()
	node := distributions.AKS.Switch(t)
	check.Equal(t, "--cloud-config", node.Object(t).Annotations["example.com/cloud-config"], "azure.json")
}

func TestGKE(t *testing.T) {
	t.Parallel()
	node := distributions.GKE.Switch(t)
	spec := idlePod()
	spec.Spec.Volumes = []v1.Volume{{Name: "shared", VolumeSource: v1.VolumeSource{NFS: &v1.NFSVolumeSource{Server: "127.0.0.1", Path: "/export"}}}}
	spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "shared", MountPath: "/shared"}}
	node.RunPod(t, spec).Expect(t, "main", testbed.Outputs{
		"cat /proc/sys/net/ipv4/tcp_fin_timeout": "47",
		"cat /shared/arguments":                  "mount -t nfs 127.0.0.1:/export",
	})

	// The kubelet has written the file already.
	resolvConf := filepath.Join(node.Dir, "containerized_mounter/rootfs/etc/resolv.conf")
	check.Must(t, os.Remove(resolvConf))
	node.StopAgent(t)
	node.StartAgentBinary(t, testbed.Build(t, "./test/distributions/vendorkubelet"))
	check.Equal(t, "the mounter's DNS", readFile(t, resolvConf), "nameserver 10.8.0.10\nsearch project.internal zone.internal\n")

	response, err := http.Get("http://" + net.JoinHostPort(node.IP, "10255") + "/stats/summary")
	check.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check.Must(t, err)
	var summary statsapi.Summary
	check.Must(t, json.Unmarshal(body, &summary))
	if !slices.ContainsFunc(summary.Node.SystemContainers, func(c statsapi.ContainerStats) bool { return c.Name == statsapi.SystemContainerRuntime }) {
		t.Errorf("the read-only port shows nothing for --runtime-cgroups: %s", body)
	}
}

func TestOpenShift(t *testing.T) {
	t.Parallel()
	object := distributions.OpenShift.Switch(t).Object(t)
	if _, ok := object.Labels["node-role.kubernetes.io/worker"]; !ok {
		t.Errorf("the labels are %v", object.Labels)
	}
	check.Equal(t, "the vendor's gate", object.Annotations["example.com/gate"], "true")
}

func TestKubespray(t *testing.T) {
	t.Parallel()
	distributions.Kubespray.Switch(t)
}

func TestCommandLine(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet proposes no near match")
	run := func(args ...string) string {
		result := execute(t, append([]string{testbed.AgentBinary(t)}, args...)...)
		return fmt.Sprint(result.code, " ", result.stdout, result.stderr)
	}
	check.Equal(t, "an unknown flag", run("--max-podz=1"), "1 nodeagent: unknown flag: --max-podz; did you mean \"--max-pods\"?\n")
	check.Contains(t, "--version", run("--version=v1.34.3-gke.1", "--version"), "(Kubernetes v1.34.3-gke.1)\n")
	if raw := run("--version=raw"); !strings.HasPrefix(raw, `0 version.Info{Major:"1", Minor:"34", `) {
		t.Errorf("--version=raw gives %s", raw)
	}
	if help := run("--help"); !strings.HasPrefix(help, "0 ") || !strings.Contains(help, "--max-pods") {
		t.Errorf("--help gives %s", help)
	}
}
