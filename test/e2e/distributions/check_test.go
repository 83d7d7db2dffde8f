//go:build e2e

package distributions

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nodekit/nodekit/node/preflight"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
	newer  = `{"version": 999, "state": {}}`
	// takenPort is another program's.
	takenPort = "9000"

	fails   = preflight.WillNotStart
	differs = preflight.BehavesDifferently
	passes  = preflight.NoEffect
)

// A setting is one way to set up a node. In its texts, $DIR is a new directory, whose "root"
// is the root directory and whose "d" has drop-ins, and $CGROUP is the node's cgroup root.
type setting struct {
	name  string
	flags string
	files map[string]string
	// want is the worst outcome, and says is a part of the report under its heading.
	want preflight.Outcome
	says string
}

func dropIn(content string) map[string]string { return map[string]string{"d/a.conf": header + content} }

func file(path, content string) map[string]string { return map[string]string{path: content} }

func kubeconfig(server, user string) map[string]string {
	return file("kubeconfig", fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
  clusters: [{name: c, cluster: {server: %q, insecure-skip-tls-verify: true}}], users: [{name: u, user: {%s}}]}`, server, user))
}

const (
	enforceKube = "--enforce-node-allocatable=pods,kube-reserved --kube-reserved=cpu=10m "
	selfSigned  = "--tls-cert-file= --tls-private-key-file= "
)

var settings = []setting{
	// This comes first, because its start registers the Node.
	{"no Node", "", nil, differs, "there is no Node named"},
	{"nothing amiss", "", nil, passes, ""},
	{"another's name", "--hostname-override=other", nil, differs, "reading the Node other"},

	{"bad value", "--max-pods=-1", nil, fails, "maxPods"},
	{"bad drop-in", "", dropIn("port: ["), fails, "a.conf"},
	{"missing file", "--config=$DIR/none", nil, fails, "no such file"},
	{"unknown field", "", dropIn("maxpods: 3"), passes, "maxPods"},
	{"flag for cAdvisor", "--containerd=/socket", nil, passes, "--containerd"},
	{"removed mode", "--runonce", nil, differs, "The agent keeps running"},
	{"own release", "--version=v1.34.0-gke.1", nil, passes, ""},
	{"another release", "--version=v1.30.1-gke.1", nil, differs, "behaves as one of 1.34"},

	{"missing reserved cgroup", enforceKube + "--kube-reserved-cgroup=$CGROUP/none", nil, fails, "/none does not exist"},
	{"reserved cgroup that the agent makes", enforceKube + "--kube-reserved-cgroup=$CGROUP/kube --kubelet-cgroups=$CGROUP/kube/agent", nil, passes, ""},
	{"reserved cgroup that is not enforced", "--kube-reserved-cgroup=$CGROUP/none", nil, passes, ""},
	{"missing cgroup root", "--cgroup-root=$CGROUP/none", nil, fails, "/none does not exist"},
	{"too much reserved", "--system-reserved=memory=1Pi", nil, fails, "memory"},
	{"static CPUs with none reserved", "--cpu-manager-policy=static", nil, fails, "reserved"},
	{"unknown CPU option", "--cpu-manager-policy=static --reserved-cpus=0 --cpu-manager-policy-options=fast=true", nil, fails, "fast"},
	{"static memory with none reserved", "--memory-manager-policy=Static", nil, fails, "reserved"},
	{"unknown topology policy", "--topology-manager-policy=tight", nil, fails, "tight"},
	{"sysctl of the host", "--allowed-unsafe-sysctls=vm.swappiness", nil, fails, "vm.swappiness"},

	{"missing kubeconfig", "--kubeconfig=$DIR/none", nil, fails, "kubeconfig"},
	{"kubeconfig that can't be written", "--kubeconfig=$DIR/read-only/new --bootstrap-kubeconfig=$DIR/kubeconfig", kubeconfig("https://127.0.0.1:1", "token: t"), fails, "write kubeconfig"},
	{"bootstrap yet to come", "--kubeconfig=$DIR/new --bootstrap-kubeconfig=$DIR/kubeconfig", kubeconfig("https://127.0.0.1:1", "token: t"), differs, "no valid client certificate"},
	{"rotation with nowhere to write", "--rotate-certificates --cert-dir=$DIR/read-only", nil, differs, "--cert-dir"},
	{"API server that refuses connections", "--kubeconfig=$DIR/kubeconfig", kubeconfig("https://127.0.0.1:1", "token: t"), differs, "connection refused"},
	{"missing credential plugin", "--kubeconfig=$DIR/kubeconfig", kubeconfig("https://127.0.0.1:1", execUser("[]", "no-such-plugin")), differs, "no-such-plugin"},
	{"missing image credential providers", "--image-credential-provider-config=$DIR/none --image-credential-provider-bin-dir=$DIR", nil, fails, "/none"},

	{"missing CA", "--client-ca-file=$DIR/none", nil, fails, "/none"},
	{"damaged certificate", "--tls-cert-file=$DIR/cert", file("cert", "junk"), fails, "tlsCertFile"},
	{"unknown cipher", "--tls-cipher-suites=ROT13", nil, fails, "ROT13"},
	{"self-signed certificate", selfSigned, nil, passes, ""},
	{"self-signed certificate with nowhere to write", selfSigned + "--cert-dir=$DIR/read-only", nil, fails, "serving certificate"},
	{"port in use", "--healthz-port=" + takenPort, nil, fails, "address already in use"},
	{"one port twice", "--read-only-port=10250", nil, fails, "is taken by"},
	{"address of another host", "--address=192.0.2.1", nil, fails, "192.0.2.1"},
	{"node IP of another host", "--node-ip=192.0.2.1", nil, differs, "192.0.2.1"},

	{"read-only root", "--root-dir=$DIR/read-only/root", nil, fails, "read-only file system"},
	{"root that is a file", "", file("root", ""), fails, "not a directory"},
	{"root too long for sockets", "--root-dir=$DIR/" + strings.Repeat("x", 100), nil, fails, "Unix socket"},
	{"file in the way of a socket", "", file("root/pod-resources/kubelet.sock", ""), fails, "kubelet.sock"},
	{"file in the way of plugins", "", file("root/plugins_registry", ""), fails, "plugins_registry"},
	{"lock file in a missing directory", "--lock-file=$DIR/none/lock", nil, fails, "--lock-file"},
	{"new lock file", "--lock-file=$DIR/lock", nil, passes, ""},

	{"damaged state", "", map[string]string{"root/cpu_manager_state": "junk", "root/nodekit/allocations.json": "junk"}, passes, ""},
	{"later release's allocations", "", file("root/nodekit/allocations.json", newer), fails, "allocations.json"},
	{"later release's manifests", "", file("root/nodekit/manifests.json", newer), fails, "manifests.json"},
	{"later release's devices", "", file("root/nodekit/devices.json", newer), fails, "devices.json"},
	{"later release's OOM kills", "", file("root/nodekit/oom.json", newer), fails, "oom.json"},
	{"later release's images", "--feature-gates=KubeletEnsureSecretPulledImages=true", file("root/nodekit/preloaded-images.json", newer), fails, "preloaded-images.json"},
	{"later release's checkpoint", "", file("root/nodekit/pods/uid.json", newer), fails, "uid.json"},

	{"missing resolvConf", "--resolv-conf=$DIR/none", nil, differs, "resolvConf"},
	{"read-only podLogsDir", "", dropIn("podLogsDir: $DIR/read-only/logs"), differs, "podLogsDir"},
	{"bad manifest", "--pod-manifest-path=$DIR/pods", file("pods/a.yaml", "{apiVersion: v1, kind: Pod}"), differs, "a.yaml"},
	{"missing manifests", "--pod-manifest-path=$DIR/none", nil, passes, ""},
}

func execUser(args, command string) string {
	return fmt.Sprintf("exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: %s, args: %s}", command, args)
}

func TestCheckSaysWhatAStartDoes(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet has no --check")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	node.StartDaemon(t, "other", testbed.Program(t, "busybox"), "httpd", "-f", "-p", takenPort, "-h", t.TempDir())
	testbed.Eventually(t, "the other program to listen", func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(node.IP, takenPort))
		if err != nil {
			return err
		}
		return conn.Close()
	})
	for i, s := range settings {
		t.Run(s.name, func(t *testing.T) {
			s.expect(t, node, s.apply(t, node))
			if t.Failed() {
				return // An agent that starts against expectation would spoil the later rows.
			}
			if s.want == fails {
				node.FailToStartAgent(t)
				return
			}
			expectStart(t, node)
			if i == 0 {
				node.WaitReady(t)
			}
			node.StopAgent(t)
		})
	}
}

// Each of these takes as long as --check waits, so they have a node each.
func TestCheckDoesNotWaitForEver(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet has no --check")
	silent := testbed.Listen(t) // It accepts no connection.
	for _, s := range []setting{
		{"mistyped runtime socket", "--container-runtime-endpoint=unix://$DIR/none.sock", nil, fails, "none.sock"},
		{"mistyped image socket", "--kubeconfig= --image-service-endpoint=unix://$DIR/none.sock", nil, differs, "the image service"},
		{"silent API server", "--kubeconfig=$DIR/kubeconfig", kubeconfig("https://"+silent.Addr().String(), "token: t"), differs, "reading the Node"},
		{"credential plugin that hangs", "--kubeconfig=$DIR/kubeconfig", kubeconfig("https://127.0.0.1:1", execUser(`[-c, "exec sleep 600 2>&-"]`, "sh")), differs, "asking the API server"},
	} {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
			s.expect(t, node, s.apply(t, node))
			if s.want == differs {
				expectStart(t, node)
				return
			}
			// A start waits for the runtime until it is told to stop.
			node.StartDaemon(t, "agent", append([]string{testbed.AgentBinary(t)}, node.Flags...)...)
			testbed.Eventually(t, "the agent to wait", func(context.Context) error {
				if log := node.AgentLog(t); !strings.Contains(log, "Waiting for the container runtime") {
					return errors.New(log)
				}
				return nil
			})
		})
	}
}

// apply sets the node up until the test ends, and returns $DIR.
func (s setting) apply(t *testing.T, node *testbed.Node) (dir string) {
	dir, err := os.MkdirTemp(filepath.Dir(node.RootDir), "")
	check.Must(t, err)
	readOnly := filepath.Join(dir, "read-only")
	check.Must(t, errors.Join(os.Mkdir(readOnly, 0o755), os.Mkdir(filepath.Join(dir, "d"), 0o755)))
	check.Must(t, syscall.Mount("tmpfs", readOnly, "tmpfs", syscall.MS_RDONLY, "")) // It goes with the node.

	expand := strings.NewReplacer("$DIR", dir, "$CGROUP", node.Runtime.CgroupRoot).Replace
	for name, content := range s.files {
		testbed.WriteFile(t, filepath.Join(dir, name), expand(content))
	}
	plain := node.Flags
	t.Cleanup(func() { node.Flags = plain })
	node.Flags = slices.Concat(plain, strings.Fields(expand("--root-dir=$DIR/root --cert-dir=$DIR/pki --config-dir=$DIR/d "+s.flags)))
	return dir
}

// expect runs --check.
func (s setting) expect(t *testing.T, node *testbed.Node, dir string) {
	before := outline(t, dir)
	result := execute(t, slices.Concat([]string{"nsenter", "--net=/run/netns/" + node.Name, testbed.AgentBinary(t), "--check"}, node.Flags)...)
	t.Logf("--check says:\n%s", result.stdout)
	check.Equal(t, "the files after --check", outline(t, dir), before)
	check.Contains(t, "the report", result.stdout, s.says)
	if s.want == passes {
		check.Equal(t, "the exit code and standard error", fmt.Sprint(result.code, result.stderr), "0")
		return
	}
	heading, _, _ := strings.Cut(result.stdout, ":\n")
	check.Equal(t, "the worst outcome", heading, s.want.String())
	check.Equal(t, "the exit code and standard error", fmt.Sprint(result.code, " ", result.stderr), "1 nodeagent: not all that this node uses is supported\n")
}

func expectStart(t *testing.T, node *testbed.Node) {
	node.StartAgent(t)
	testbed.Eventually(t, "the agent to be healthy", func(context.Context) error {
		response, err := http.Get("http://" + net.JoinHostPort(node.IP, "10248") + "/healthz")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return errors.New(response.Status)
		}
		return nil
	})
}

type result struct {
	stdout, stderr string
	code           int
}

func execute(t *testing.T, argv ...string) result {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Minute
	if err := cmd.Run(); cmd.ProcessState == nil || ctx.Err() != nil {
		t.Fatalf("%q: %v", argv, err)
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// outline lists the files below dir, and when each was last written.
func outline(t *testing.T, dir string) (files []string) {
	check.Must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			files = append(files, fmt.Sprint(path, " ", info.Mode(), info.ModTime()))
		}
		return err
	}))
	return files
}
